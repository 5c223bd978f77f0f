# Those of the program alone: a plug-in without its driver is reported, and stops nothing.
if(CPACK_GENERATOR STREQUAL DEB)
    set(folder ${CPACK_PACKAGE_DIRECTORY}/shlibdeps)
    file(WRITE ${folder}/debian/control "")
    # In the build folder, it may find a toolchain's libstdc++, which belongs to no package.
    file(COPY_FILE ${CPACK_QUERN_PROGRAM} ${folder}/quern)
    execute_process(COMMAND dpkg-shlibdeps -O ${folder}/quern WORKING_DIRECTORY ${folder} OUTPUT_VARIABLE found
                    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${found}")
endif()
