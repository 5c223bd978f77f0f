# Tests copy it to the name of AMD's runtime. It needs nothing of Quern's, so that MinGW can compile it alone.
if(QUERN_HIP)
    add_library(hip-stand-in MODULE runtime.cpp)
    target_compile_options(hip-stand-in PRIVATE -O0)
endif()
