# Which tests of the suites that take `--device NAME` run on which device, and which of them only before a release.
# GoogleTest's filters are patterns with colons between them, and those after a minus sign are left out.

# A test's name says that it is long.
set(QUERN_LONG_TESTS *.Deep*:*.Large*)
# An emulated GPU compiles each kernel at first use, which takes most of its time. These reach every kernel once.
string(JOIN : QUERN_SAMPLED_TESTS
       *Embeds/q4_K *Projects/q4_K Products.*RaggedWidths Products.Norm* Products.*JoinedMatricesDoes* Products.Head* Int8.Passes* Rows.* Drafting.Joins* DraftOperations.*
       Experts.Routes* Experts.FewRows Experts.*RaggedWidths *AtPageEdges/q8_0 DeltaNet.GeneratedRows DeltaNet.Prompts*
       Mamba2.GeneratedRowsAnd* Mamba2.Prompts* Streams.* SparseAttention.Se* DeltaNet.Gated*
       Activations.Agree* Residuals.StandAlone* Routers.Agree* Sample.* Scheduler.Short* PrefixCache.Short*
       KvCopy.Serves* DetachedCopy.* *CachedExperts*/biased ExpertCachePolicy.KeepsWhatWas*)

# quern_device_run(SUITE TEST FILTER [RELEASE] [ENVIRONMENT VARIABLE=VALUE...] [ARGUMENTS ARGUMENT...])
function(quern_device_run suite test filter)
    cmake_parse_arguments(PARSE_ARGV 3 run RELEASE "" "ENVIRONMENT;ARGUMENTS")
    add_test(NAME ${test} COMMAND test_${suite} ${run_ARGUMENTS} --gtest_filter=${filter}
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # With a cost these start first, which leaves the short suites to fill the end.
    set_tests_properties(${test} PROPERTIES ENVIRONMENT "${run_ENVIRONMENT}" COST 1
                         FAIL_REGULAR_EXPRESSION "Validation Error;validation\" failed to load")
    if(run_RELEASE)
        set_tests_properties(${test} PROPERTIES LABELS release)
    endif()
endfunction()

function(quern_cpu_runs suite)
    # These add depth, not paths.
    set(longest *.Deep*:*.LargeRows*:*.LargeHeads*:*.LargeFeed*:*.LargePromptPast*:*.LargeSample*)
    if(QUERN_SANITIZERS)
        string(JOIN : too_slow ${longest} WholeModel.Large* Split.LargeP* Split.LargeV* *.LargeDemand* *.LargeRuns*)
        quern_device_run(${suite} ${suite} -${QUERN_LONG_TESTS})
        # All of the back ends' large tests are too slow.
        if(suite STREQUAL engine)
            quern_device_run(${suite} ${suite}_long *.Large*-${too_slow} RELEASE)
        endif()
        quern_device_run(${suite} ${suite}_portable -${QUERN_LONG_TESTS} RELEASE ARGUMENTS --portable)
        return()
    endif()
    quern_device_run(${suite} ${suite} -${longest})
    quern_device_run(${suite} ${suite}_long ${longest} RELEASE)
    quern_device_run(${suite} ${suite}_portable -${QUERN_LONG_TESTS} ARGUMENTS --portable)
    quern_device_run(${suite} ${suite}_portable_long *.Large*-*LargeRows*:*LargeHeads*:*LargePrompt*:Sch*:Pre*:Spec*
                     RELEASE ARGUMENTS --portable)
endfunction()

set(QUERN_NEVER_EMULATED ${QUERN_LONG_TESTS}:*BesideAnotherType/*f*:*BesideAnotherType/q*_1)
# For a second size of warp or level of kernels.
set(QUERN_VARIANT_TESTS DeltaNet.*:Mamba2.Prompts*:*AtPageEdges/q8_0:*Projects/q3_K:*RaggedWidths:Sample.Every*:WholeModel.Short*)

function(quern_sycl_runs suite)
    # Intel's CPU driver needs its toolchain's C++ library, which is newer than the distribution's.
    set(device ENVIRONMENT LD_PRELOAD=${QUERN_SYCL_LIBRARIES}/libstdc++.so.6 ARGUMENTS --device SYCL0)
    quern_device_run(${suite} ${suite}_sycl ${QUERN_SAMPLED_TESTS} ${device})
    quern_device_run(${suite} ${suite}_sycl_rest -${QUERN_NEVER_EMULATED}:${QUERN_SAMPLED_TESTS} RELEASE ${device})
    quern_device_run(${suite} ${suite}_sycl_32 ${QUERN_VARIANT_TESTS} RELEASE ${device} --tile-shape 1)
endfunction()

function(quern_vulkan_runs suite)
    set(share ${QUERN_VULKAN_HEADERS}/../share/vulkan)
    set(environment)
    if(EXISTS ${share}/explicit_layer.d/VkLayer_khronos_validation.json)
        # The layer needs its toolchain's libraries. The loader goes on without it, and says so only in its log.
        set(environment VK_ADD_LAYER_PATH=${share}/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
            LD_LIBRARY_PATH=${QUERN_VULKAN_HEADERS}/../lib VK_LOADER_DEBUG=layer)
    endif()
    file(GLOB driver ${share}/icd.d/lvp_icd*.json)
    if(NOT driver OR QUERN_VULKAN_HEADERS STREQUAL /usr/include)
        # Debian 12's lavapipe compiles five times as slowly as a recent one, and with 16 lanes slower still.
        file(GLOB driver /usr/share/vulkan/icd.d/lvp_icd*.json)
        list(JOIN driver : driver)
        set(device ENVIRONMENT ${environment} VK_DRIVER_FILES=${driver} ARGUMENTS --device Vulkan0)
        set(few DeltaNet.GeneratedRows:*AtPageEdges/q8_0:*Projects/q3_K:Sample.Every*:Scheduler.ShortBatch*)
        quern_device_run(${suite} ${suite}_vulkan ${few} ${device})
        quern_device_run(${suite} ${suite}_vulkan_rest ${QUERN_VARIANT_TESTS}-*Mixture*:${few} RELEASE ${device})
        return()
    endif()
    # LLVM's optimiser takes longer over these kernels than they then run.
    set(device ARGUMENTS --device Vulkan0 ENVIRONMENT ${environment} VK_DRIVER_FILES=${driver} GALLIVM_PERF=nopt)
    quern_device_run(${suite} ${suite}_vulkan ${QUERN_SAMPLED_TESTS} ${device})
    quern_device_run(${suite} ${suite}_vulkan_rest -${QUERN_NEVER_EMULATED}:${QUERN_SAMPLED_TESTS} RELEASE ${device})
    quern_device_run(${suite} ${suite}_vulkan_16_plain ${QUERN_VARIANT_TESTS} RELEASE ${device}
                     LP_NATIVE_VECTOR_WIDTH=512 ARGUMENTS --plain)
    # With 16 lanes, lavapipe is listed a second time with two teams in each subgroup, as a Vega has.
    quern_device_run(${suite} ${suite}_vulkan_8_in_16 ${QUERN_VARIANT_TESTS} RELEASE ${device}
                     LP_NATIVE_VECTOR_WIDTH=512 ARGUMENTS --device Vulkan1)
endfunction()

# quern_device_test(NAME [LIBRARIES...]): as quern_test, for such a suite. It runs on the CPU with its best and its
# portable kernels, and on SYCL's and Vulkan's emulated devices.
function(quern_device_test name)
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    add_executable(test_${name} ${sources})
    target_link_libraries(test_${name} PRIVATE ${ARGN} test_device_main)
    target_compile_options(test_${name} PRIVATE -O0)
    quern_cpu_runs(${name})
    if(QUERN_SYCL)
        quern_sycl_runs(${name})
    endif()
    if(QUERN_VULKAN)
        quern_vulkan_runs(${name})
    endif()
endfunction()
