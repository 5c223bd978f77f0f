find_package(CUDAToolkit 12.0 REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB own_kernels CONFIGURE_DEPENDS *.cu)
set_source_files_properties(${QUERN_GPU_KERNELS} ${QUERN_PANEL_KERNELS} PROPERTIES LANGUAGE CUDA)

add_library(quern-cuda MODULE ${host_sources} ${own_kernels} ${QUERN_GPU_KERNELS} ${QUERN_PANEL_KERNELS})
target_link_libraries(quern-cuda PRIVATE quern_gpu CUDA::cudart_static CUDA::cublasLt)
target_link_options(quern-cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_definitions(quern-cuda PRIVATE QUERN_GPU_PLATFORM="backends/cuda/platform.cuh")

# Debian 12's CMake knows neither nvcc's C++20 nor the suffix of 90a, so both are spelt out.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(options --expt-relaxed-constexpr)
foreach(architecture ${QUERN_CUDA_ARCHITECTURES})
    if(architecture STREQUAL 90)
        set(architecture 90a)
    endif()
    list(APPEND options -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
if(QUERN_WERROR)
    list(APPEND options --Werror=all-warnings)
endif()
set_target_properties(quern-cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)

target_compile_options(quern-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
