# The host's side is compiled once. Each platform compiles the kernels itself.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(quern_gpu STATIC ${sources})
target_link_libraries(quern_gpu PUBLIC quern_device)

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
set(QUERN_GPU_KERNELS ${kernels} PARENT_SCOPE)
file(GLOB kernels CONFIGURE_DEPENDS kernels/panels/*.cpp)
set(QUERN_PANEL_KERNELS ${kernels} PARENT_SCOPE)

# Clang 18 and later mangle some of fmt's names otherwise than the GCC that built the distribution's library.
set(QUERN_FOREIGN_FLAGS -std=c++20 -fPIC -fvisibility=hidden -DFMT_HEADER_ONLY PARENT_SCOPE)

# quern_foreign_objects(VARIABLE NAME COMPILER path FLAGS ... SOURCES ...): compiles sources for the back end NAME, and lists
# the objects in VARIABLE. CMake takes one C++ compiler for a project, so these are built by custom commands.
function(quern_foreign_objects variable name)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" COMPILER "FLAGS;SOURCES")
    set(objects)
    foreach(source ${arg_SOURCES})
        cmake_path(GET source STEM stem)
        set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
        add_custom_command(
            OUTPUT ${object}
            COMMAND ${arg_COMPILER} ${QUERN_FOREIGN_FLAGS} ${arg_FLAGS} ${QUERN_WARNINGS} -Wno-unknown-warning-option
                    -Wno-missing-designated-field-initializers -I${PROJECT_SOURCE_DIR}/src
                    -idirafter $<JOIN:$<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-idirafter$<SEMICOLON>>
                    "-DQUERN_GPU_PLATFORM=\"backends/${name}/platform.h\"" -MMD -MF ${object}.d -c ${source} -o ${object}
            DEPENDS ${source}
            DEPFILE ${object}.d
            COMMENT "Building ${name} object ${stem}.o"
            COMMAND_EXPAND_LISTS VERBATIM)
        list(APPEND objects ${object})
    endforeach()
    set(${variable} ${objects} PARENT_SCOPE)
endfunction()

# quern_foreign_plugin(NAME COMPILER path FLAGS ... COMPILE_FLAGS ... LINK_FLAGS ...): libquern-NAME.so, from the shared
# kernels and the current folder's runtime.cpp, all compiled and linked by that compiler.
function(quern_foreign_plugin name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" COMPILER "FLAGS;COMPILE_FLAGS;LINK_FLAGS")
    quern_foreign_objects(objects ${name} COMPILER ${arg_COMPILER} FLAGS ${arg_FLAGS} ${arg_COMPILE_FLAGS}
                          SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/runtime.cpp ${QUERN_GPU_KERNELS})
    set(compiler ${arg_COMPILER} ${QUERN_FOREIGN_FLAGS} ${arg_FLAGS})
    set(plugin ${PROJECT_BINARY_DIR}/libquern-${name}.so)
    add_custom_command(
        OUTPUT ${plugin}
        COMMAND ${compiler} -shared ${objects} $<TARGET_FILE:quern_gpu> $<TARGET_FILE:quern_device>
                $<TARGET_FILE:quern_tables> $<TARGET_FILE:quern_base> $<TARGET_FILE:fmt::fmt> ${arg_LINK_FLAGS}
                -Wl,--exclude-libs,ALL -Wl,--no-undefined -o ${plugin}
        DEPENDS ${objects} quern_gpu quern_device quern_tables quern_base
        COMMENT "Linking libquern-${name}.so"
        VERBATIM)
    add_custom_target(quern-${name} ALL DEPENDS ${plugin})
endfunction()

# quern_use_newer_cpp_library(FOLDER): a process has one libstdc++, which the program loads before any plug-in. Where a
# toolchain's runtime comes with a newer one than the compiler's, as conda-forge's do, the program in the build folder
# takes that. It is found through a link, so that the toolchain's other libraries do not hide the system's.
function(quern_use_newer_cpp_library folder)
    set(link ${PROJECT_BINARY_DIR}/newer-libraries/libstdc++.so.6)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6 OUTPUT_VARIABLE compilers
                    OUTPUT_STRIP_TRAILING_WHITESPACE)
    set(toolchains ${folder}/libstdc++.so.6)
    foreach(owner compilers toolchains)
        file(REAL_PATH ${${owner}} real)
        string(REGEX MATCH "[0-9][0-9.]*$" ${owner}_version ${real})
    endforeach()
    if(EXISTS ${toolchains} AND toolchains_version VERSION_GREATER compilers_version)
        cmake_path(GET link PARENT_PATH links)
        file(MAKE_DIRECTORY ${links})
        file(CREATE_LINK ${toolchains} ${link} SYMBOLIC)
        # BUILD_RPATH would end in an empty entry, which means the working folder.
        set_property(TARGET quern PROPERTY LINK_FLAGS "-Wl,-rpath,'$ORIGIN/newer-libraries'")
    endif()
endfunction()
