quern_library(planning quern_gpu)
