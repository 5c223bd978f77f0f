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
target_compile_options(quern-simulator PRIVATE -O1 -fno-strict-aliasing -ffp-contract=off
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# Each kernel is a unit of its own, as on the GPUs.
set_target_properties(quern-simulator PROPERTIES UNITY_BUILD OFF)

set(never ${QUERN_LONG_TESTS}:*BesideAnotherType/*)
set(sampled ${QUERN_SAMPLED_TESTS}:*IntegerKeys.InEvery*)
foreach(model mma rdna3 rdna4 dpas)
    set(device ARGUMENTS --plugin $<TARGET_FILE:quern-simulator> --device HIP-${model})
    if(model STREQUAL rdna4)
        # Sampling is the same on every model. Its searches wait at many barriers, which are slow here.
        quern_device_run(backends backends_${model} -${never}:Sample.Every*:Sample.TheWhole*:Sample.TokensFollow* ${device})
    else()
        quern_device_run(backends backends_${model} ${sampled}-Sample.* ${device})
        quern_device_run(backends backends_${model}_rest -${never}:${sampled} RELEASE ${device})
    endif()
    # Only the second tile shape has the tallest blocks, for which DPAS has a GEMM of its own.
    if(NOT model STREQUAL mma)
        quern_device_run(backends backends_${model}_tall Products.*Tallest* ${device} --tile-shape 1)
        quern_device_run(backends backends_${model}_tall_rest *Tall*:*OneBand*-Products.*Tallest* RELEASE ${device} --tile-shape 1)
    endif()
endforeach()

# An engine opens its devices by name, from the plug-ins beside its program.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/engine)
add_test(NAME simulated_engine_folder COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:test_engine> ${folder}/test_engine)
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK ${PROJECT_BINARY_DIR}/libquern-simulator.so ${folder}/libquern-hip.so SYMBOLIC)
set(run ${folder}/test_engine --device HIP-rdna4)
add_test(NAME engine_pushes COMMAND ${run} --gtest_filter=*/Push.*-*.Large* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME engine_pushes_long COMMAND ${run} --gtest_filter=*/Push.Large* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME engine_assist COMMAND ${run} --gtest_filter=CpuAssist.Short* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME engine_assist_long COMMAND ${run} --gtest_filter=CpuAssist.Large* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(simulated_engine_folder PROPERTIES FIXTURES_SETUP simulated_engine)
set_tests_properties(engine_pushes engine_pushes_long engine_assist engine_assist_long
                     PROPERTIES FIXTURES_REQUIRED simulated_engine)
set_tests_properties(engine_pushes_long engine_assist_long PROPERTIES LABELS release)
