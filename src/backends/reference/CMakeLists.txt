quern_library(reference quern_device quern_formats)
quern_hot_sources(*.cpp)
