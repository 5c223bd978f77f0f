#include <cstdlib>

#include "formats/image.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    const std::string start("\xff\xd8\xff\xe1\x01\0Exif\0\0", 12);
    const std::string bytes(data, data + size);
    for (const std::string& file : {bytes, start + bytes}) {
        if (const int32_t orientation = quern::jpeg_orientation(file); orientation < 1 || orientation > 8) std::abort();
    }
    return 0;
}
