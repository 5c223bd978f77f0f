quern_library(server quern_lab)
target_link_libraries(quern_server PRIVATE Boost::headers OpenSSL::SSL $<$<BOOL:${WIN32}>:mswsock>)
# Requests are cheap beside the model, and this code takes long to optimise.
target_compile_options(quern_server PRIVATE -O1)
set_source_files_properties(console.cpp console_models.cpp jobs.cpp inspector.cpp PROPERTIES COMPILE_OPTIONS -O0)

file(GLOB page CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/console/*.html ${PROJECT_SOURCE_DIR}/console/*.css
     ${PROJECT_SOURCE_DIR}/console/*.js ${PROJECT_SOURCE_DIR}/console/*.svg)
find_file(QUERN_CHART_JS chart.min.js PATHS ${QUERN_JS_LIBRARIES} PATH_SUFFIXES chart.js NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)
find_file(QUERN_MARKED_JS marked.min.js PATHS ${QUERN_JS_LIBRARIES} PATH_SUFFIXES marked NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH REQUIRED)
list(APPEND page ${QUERN_CHART_JS} ${QUERN_MARKED_JS})
list(JOIN page , listed)
add_custom_command(OUTPUT console_files.inc DEPENDS ${page} COMMENT "Embedding the console" VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DOUTPUT=console_files.inc -DFILES=${listed} -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
target_sources(quern_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/console_files.inc)
set_source_files_properties(page.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
# Each connection moves to a context of its own, and a socket cannot always leave a completion port.
set_source_files_properties(http.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_IOCP)
