find_package(CUDAToolkit 12.0 REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB cuda_kernels CONFIGURE_DEPENDS *.cu)
set_source_files_properties(${QUERN_GPU_KERNELS} ${QUERN_PANEL_KERNELS} PROPERTIES LANGUAGE CUDA)

add_library(quern-cuda MODULE ${host_sources} ${cuda_kernels} ${QUERN_GPU_KERNELS} ${QUERN_PANEL_KERNELS})
target_link_libraries(quern-cuda PRIVATE quern_gpu CUDA::cudart_static CUDA::cublasLt)
target_link_options(quern-cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_definitions(quern-cuda PRIVATE QUERN_GPU_PLATFORM="backends/cuda/platform.cuh")

# Debian 12's CMake knows neither nvcc's C++20 nor the suffix of 90a, so both are spelt out.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(options --expt-relaxed-constexpr)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
set(architectures)
foreach(architecture ${QUERN_CUDA_ARCHITECTURES})
    if(architecture GREATER 90 AND NOT known MATCHES "compute_${architecture}\n")
        message(WARNING "This nvcc predates compute capability ${architecture}, so the driver will compile the kernels "
                        "from PTX at their first use. CUDA 12.8 or later compiles them for the RTX 50 series.")
        set(architecture 89)
    endif()
    list(APPEND architectures ${architecture})
endforeach()
list(REMOVE_DUPLICATES architectures)
# The driver compiles PTX for later cards. Hopper's code has instructions that they lack, so it comes without.
foreach(architecture ${architectures})
    if(architecture STREQUAL 90)
        list(APPEND options -gencode=arch=compute_90a,code=sm_90a)
    else()
        list(APPEND options -gencode=arch=compute_${architecture},code=sm_${architecture}
                            -gencode=arch=compute_${architecture},code=compute_${architecture})
    endif()
endforeach()
list(JOIN architectures , listed)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS QUERN_CUDA_ARCHITECTURES=${listed})
if(QUERN_WERROR)
    list(APPEND options --Werror=all-warnings)
endif()
set_target_properties(quern-cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)

target_compile_options(quern-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
