# Language level, warnings and the compiler cache.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The plug-ins link some of the libraries. Hidden symbols keep calls as direct as in a plain executable.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Where CMAKE_UNITY_BUILD is on, each target is one unit, so that adding a file cannot make two others' names clash.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(QUERN_SANITIZERS)
    set(CMAKE_CXX_FLAGS_RELEASE -O0)
endif()

# quern_hot_sources(FILE...): instrumented code is slow to optimise, so under sanitizers only these of a folder are.
function(quern_hot_sources)
    if(QUERN_SANITIZERS)
        file(GLOB sources ${ARGN})
        set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
    endif()
endfunction()

set(QUERN_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 finds overlaps that cannot happen in std::string (its bug 105329).
    list(APPEND QUERN_WARNINGS -Wno-restrict)
endif()
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC takes an included source for a header, where a member of a private type would be a fault.
    list(APPEND QUERN_WARNINGS -Wno-subobject-linkage)
endif()
if(QUERN_WERROR)
    list(APPEND QUERN_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${QUERN_WARNINGS}>")

if(MINGW)
    add_compile_definitions(_WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN NOMINMAX)
    # On Windows, GCC cannot align the stack for AVX, yet spills as if it had (its bug 54412).
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wa,-mbig-obj,-muse-unaligned-vector-move>")
    add_link_options(-static)
endif()

if(QUERN_SANITIZERS)
    add_compile_options(-fsanitize=${QUERN_SANITIZERS} -fno-sanitize-recover=all -g1)
    add_link_options(-fsanitize=${QUERN_SANITIZERS})
endif()
# With Clang's sanitizers come the fuzzers.
if(QUERN_SANITIZERS MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    set(QUERN_FUZZ ON)
endif()

find_program(QUERN_CCACHE ccache)
if(QUERN_CCACHE)
    # Relative paths let checkouts in different folders share one cache.
    set(QUERN_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${QUERN_CCACHE})
    set(CMAKE_CXX_COMPILER_LAUNCHER ${QUERN_LAUNCHER})
    set(CMAKE_CUDA_COMPILER_LAUNCHER ${QUERN_LAUNCHER})
endif()
