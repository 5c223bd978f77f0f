# quern_library(NAME [LIBRARIES...]): the static library quern_NAME, from every .cpp under the current folder.
function(quern_library name)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
    add_library(quern_${name} STATIC ${sources})
    target_include_directories(quern_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(quern_${name} PUBLIC ${ARGN})
endfunction()

# quern_test(NAME [LIBRARIES...]): the GoogleTest program test_NAME, from every .cpp in the current folder.
# It runs in the repository root, so fixtures are at tests/fixtures.
function(quern_test name)
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    add_executable(test_${name} ${sources})
    target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(test_${name} PRIVATE ${ARGN} GTest::gtest_main)
    # Test bodies take far longer to optimise than to run.
    target_compile_options(test_${name} PRIVATE -O0)
    add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

# quern_fuzzer(NAME SEEDS [LIBRARIES...]): the libFuzzer program fuzz_NAME, from fuzz/NAME.cpp, where QUERN_FUZZ is on.
# Its test runs for a few seconds, starting from the files in the folder SEEDS, to which it never writes.
function(quern_fuzzer name seeds)
    if(NOT QUERN_FUZZ)
        return()
    endif()
    add_executable(fuzz_${name} fuzz/${name}.cpp)
    target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    foreach(library ${ARGN})
        target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link)
    endforeach()
    cmake_path(ABSOLUTE_PATH seeds)
    set(found ${PROJECT_BINARY_DIR}/corpus/${name})
    file(MAKE_DIRECTORY ${found})
    add_test(NAME fuzz_${name} WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
             COMMAND fuzz_${name} -seed=1 -max_total_time=10 -max_len=8192 -timeout=10 ${found} ${seeds})
endfunction()

# quern_device_test(NAME [LIBRARIES...]): as quern_test, for a suite that takes `--device NAME`. It runs on the CPU with
# its best and its portable kernels, and on SYCL's and Vulkan's emulated devices. The longest tests run only with the best.
function(quern_device_test name)
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    add_executable(test_${name} ${sources})
    target_link_libraries(test_${name} PRIVATE ${ARGN} test_device_main)
    target_compile_options(test_${name} PRIVATE -O0)
    add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    add_test(NAME ${name}_portable COMMAND test_${name} --portable --gtest_filter=-*.Deep*:*LargeRows*:*LargeHeads*:*LargePrompt*:Sch*:Pre*:Spec*Large*
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # These compile each kernel at first use, which takes most of their time, so the variations are sampled.
    set(short -*.Deep*:*.Large*:*BesideAnotherType/*f*:*BesideAnotherType/q*_1)
    set(sampled DeltaNet.*:*AtPageEdges/q8_0:*Projects/q3_K:*RaggedWidths:Sample.Every*:WholeModel.Short*)
    if(QUERN_SYCL)
        # Intel's CPU driver needs its toolchain's C++ library, which is newer than the distribution's.
        set(environment LD_PRELOAD=${QUERN_SYCL_LIBRARIES}/libstdc++.so.6)
        quern_device_run(${name} sycl_16 "${environment}" --device SYCL0 --gtest_filter=${short})
        quern_device_run(${name} sycl_32 "${environment}" --device SYCL0 --tile-shape 1 --gtest_filter=${sampled})
    endif()
    if(QUERN_VULKAN)
        file(GLOB driver ${QUERN_VULKAN_HEADERS}/../share/vulkan/icd.d/lvp_icd*.json)
        set(layers ${QUERN_VULKAN_HEADERS}/../share/vulkan/explicit_layer.d)
        set(environment VK_DRIVER_FILES=${driver})
        if(EXISTS ${layers}/VkLayer_khronos_validation.json)
            # The layer needs its toolchain's libraries. The loader goes on without it, and says so only in its log.
            list(APPEND environment VK_ADD_LAYER_PATH=${layers} VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
                 LD_LIBRARY_PATH=${QUERN_VULKAN_HEADERS}/../lib VK_LOADER_DEBUG=layer)
        endif()
        # Debian 12's lavapipe compiles five times as slowly as a recent one, and with 16 lanes slower still.
        if(QUERN_VULKAN_HEADERS STREQUAL /usr/include)
            quern_device_run(${name} vulkan_8 "${environment}" --device Vulkan0 --gtest_filter=${sampled}-*Mixture*)
            return()
        endif()
        # LLVM's optimiser takes longer over these kernels than they then run.
        list(APPEND environment GALLIVM_PERF=nopt)
        quern_device_run(${name} vulkan_8 "${environment}" --device Vulkan0 --gtest_filter=${short})
        quern_device_run(${name} vulkan_16_plain "${environment};LP_NATIVE_VECTOR_WIDTH=512" --device Vulkan0 --plain --gtest_filter=${sampled})
    endif()
endfunction()

# quern_device_run(NAME VARIANT ENVIRONMENT ARGUMENTS...)
function(quern_device_run name variant environment)
    add_test(NAME ${name}_${variant} COMMAND test_${name} ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # With a cost these start first, which leaves the short suites to fill the end.
    set_tests_properties(${name}_${variant} PROPERTIES ENVIRONMENT "${environment}" COST 1
                         FAIL_REGULAR_EXPRESSION "Validation Error;validation\" failed to load")
endfunction()
