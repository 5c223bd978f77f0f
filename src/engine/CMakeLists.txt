quern_library(engine quern_models quern_loader)
target_link_libraries(quern_engine PRIVATE PkgConfig::XXHASH)
# Its loops over pixels need vectors.
set_source_files_properties(image_encoder.cpp PROPERTIES COMPILE_OPTIONS -O3)
