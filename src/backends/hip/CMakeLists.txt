# Only the kernels need Clang and AMD's device libraries. Nothing needs HIP's headers, or its runtime before it runs.
find_program(QUERN_HIP_COMPILER NAMES amdclang++ clang++ PATHS ${QUERN_HIP_ROOT}/bin ${QUERN_HIP_ROOT}/llvm/bin
             NO_DEFAULT_PATH REQUIRED)
find_path(QUERN_HIP_BITCODE ocml.bc HINTS ${QUERN_HIP_ROOT} PATH_SUFFIXES amdgcn/bitcode lib/amdgcn/bitcode REQUIRED)

list(TRANSFORM QUERN_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
list(JOIN QUERN_HIP_ARCHITECTURES , listed)
# Version 5 of the code objects is the one that every ROCm 6 and 7 loads.
set(flags -O3 -x hip ${architectures} -nogpuinc -fhip-new-launch-api -mcode-object-version=5 --rocm-path=${QUERN_HIP_ROOT}
          --rocm-device-lib-path=${QUERN_HIP_BITCODE})
if(MINGW)
    # The launchers beside the kernels must use the same C++ library as the rest.
    set(folders ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
    list(FILTER folders INCLUDE REGEX "include/c\\+\\+")
    list(TRANSFORM folders PREPEND -isystem)
    list(APPEND flags --target=x86_64-w64-mingw32 -nostdinc++ ${folders})
    # The device libraries were built for Linux's wchar_t, which no kernel uses.
    list(APPEND flags -Xarch_device -fno-short-wchar)
endif()
quern_foreign_objects(kernels hip COMPILER ${QUERN_HIP_COMPILER} FLAGS ${flags} SOURCES ${QUERN_GPU_KERNELS})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(quern-hip MODULE ${sources} ${kernels})
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS QUERN_HIP_ARCHITECTURES="${listed}")
set_target_properties(quern-hip PROPERTIES UNITY_BUILD OFF)
target_link_libraries(quern-hip PRIVATE quern_gpu $<$<BOOL:${WIN32}>:dxgi>)
target_link_options(quern-hip PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

# A build for this machine also finds the runtime that came with its toolchain.
file(GLOB runtime ${QUERN_HIP_ROOT}/lib/libamdhip64.so*)
if(runtime AND QUERN_HIP_TOOLCHAIN_RUNTIME AND NOT WIN32)
    target_link_options(quern-hip PRIVATE LINKER:-rpath,${QUERN_HIP_ROOT}/lib)
    quern_use_newer_cpp_library(${QUERN_HIP_ROOT}/lib)
endif()
