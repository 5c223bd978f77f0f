quern_library(app quern_chat quern_doctor)
