quern_library(lab quern_app quern_bench)
target_link_libraries(quern_lab PRIVATE PkgConfig::SQLITE)
# None of it is in a model's way, and JSON takes long to optimise.
target_compile_options(quern_lab PRIVATE -O0)

execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE commit
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
set_source_files_properties(build.cpp PROPERTIES COMPILE_DEFINITIONS "QUERN_BUILD=\"${PROJECT_VERSION} ${commit}\"")
