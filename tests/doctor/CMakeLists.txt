quern_test(doctor test_support)

if(NOT QUERN_SANITIZERS)
    add_library(quern-mock-gpu MODULE mock_gpu/plugin.cpp)
    target_include_directories(quern-mock-gpu PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(quern-mock-gpu PRIVATE quern_cpu ${CMAKE_DL_LIBS})
    target_link_options(quern-mock-gpu PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
    target_compile_options(quern-mock-gpu PRIVATE -O0)
endif()
