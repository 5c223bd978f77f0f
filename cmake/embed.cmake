# cmake -DOUTPUT=FILE -DFILES=A,B -P embed.cmake: writes {"/name", "bytes"sv}, for each file.
string(REPLACE "," ";" FILES "${FILES}")
file(WRITE ${OUTPUT} "")
foreach(path ${FILES})
    cmake_path(GET path FILENAME name)
    file(READ ${path} bytes HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
    file(APPEND ${OUTPUT} "{\"/${name}\", \"${bytes}\"sv},\n")
endforeach()
