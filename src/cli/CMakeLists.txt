file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(quern ${sources})
target_link_libraries(quern PRIVATE quern_server quern_app quern_bench)
set_source_files_properties(main.cpp doctor.cpp PROPERTIES COMPILE_DEFINITIONS QUERN_VERSION="${PROJECT_VERSION}")
