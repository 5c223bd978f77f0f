quern_library(doctor quern_loader quern_formats)
quern_hot_sources(rig.cpp scenarios.cpp)
