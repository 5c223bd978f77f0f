quern_library(text quern_formats)
target_link_libraries(quern_text PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)
