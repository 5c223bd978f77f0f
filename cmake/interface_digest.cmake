# cmake -DOUTPUT=FILE -DSOURCE=FOLDER -DVERSION=X -P interface_digest.cmake: defines plugin::interface_digest().
file(GLOB headers ${SOURCE}/device/*.h)
set(text ${VERSION})
foreach(header ${headers} ${SOURCE}/formats/tensor_type.h)
    file(SHA256 ${header} digest)
    string(APPEND text ${digest})
endforeach()
string(SHA256 digest ${text})
string(SUBSTRING ${digest} 0 16 digest)
file(WRITE ${OUTPUT} "#include \"device/plugin_table.h\"\n\nuint64_t quern::plugin::interface_digest() {\n"
                     "    return 0x${digest}ULL;\n}\n")
