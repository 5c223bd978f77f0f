find_program(QUERN_HIP_COMPILER NAMES amdclang++ clang++ PATHS ${QUERN_HIP_ROOT}/bin ${QUERN_HIP_ROOT}/llvm/bin
             NO_DEFAULT_PATH REQUIRED)
find_path(QUERN_HIP_HEADERS hip/hip_runtime.h HINTS ${QUERN_HIP_ROOT}/include REQUIRED)
find_path(QUERN_HIP_BITCODE ocml.bc HINTS ${QUERN_HIP_ROOT} PATH_SUFFIXES amdgcn/bitcode lib/amdgcn/bitcode REQUIRED)
find_library(QUERN_HIP_LIBRARY amdhip64 HINTS ${QUERN_HIP_ROOT}/lib REQUIRED)
cmake_path(GET QUERN_HIP_LIBRARY PARENT_PATH libraries)

list(TRANSFORM QUERN_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
list(JOIN QUERN_HIP_ARCHITECTURES , listed)
# A root without HIP's own version file, as conda-forge's is, would get the launch calls of a far older HIP.
set(flags -x hip ${architectures} --rocm-path=${QUERN_HIP_ROOT} --rocm-device-lib-path=${QUERN_HIP_BITCODE}
          --hip-version=6.0.0 -idirafter ${QUERN_HIP_HEADERS} "-DQUERN_HIP_ARCHITECTURES=\"${listed}\"")

quern_foreign_plugin(hip
    COMPILER ${QUERN_HIP_COMPILER}
    FLAGS -O3
    COMPILE_FLAGS ${flags}
    LINK_FLAGS ${QUERN_HIP_LIBRARY} -Wl,-rpath,${libraries})
quern_use_newer_cpp_library(${libraries})
