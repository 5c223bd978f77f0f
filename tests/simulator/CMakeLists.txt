# The shared GPU kernels on the host, over software models of each vendor's matrix instructions. It is a plug-in, and
# takes the place of HIP's beside a copy of the program. Fibres and sanitizers do not mix.
if(QUERN_SANITIZERS)
    return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(quern-simulator MODULE ${sources} ${QUERN_GPU_KERNELS} ${QUERN_PANEL_KERNELS})
target_include_directories(quern-simulator PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(quern-simulator PRIVATE quern_gpu)
target_link_options(quern-simulator PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_definitions(quern-simulator PRIVATE QUERN_GPU_PLATFORM="simulator/platform.h")
target_compile_options(quern-simulator PRIVATE -O1 -fno-strict-aliasing -ffp-contract=off -Wno-maybe-uninitialized)

foreach(model mma rdna3 rdna4 dpas)
    add_test(NAME backends_${model} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
             COMMAND test_backends --plugin $<TARGET_FILE:quern-simulator> --device HIP-${model} --gtest_filter=-*.Deep*:*.Large*:Sample.*:*BesideAnotherType/*)
endforeach()
