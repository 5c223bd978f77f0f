quern_library(engine quern_models quern_loader)
target_link_libraries(quern_engine PRIVATE PkgConfig::XXHASH)
