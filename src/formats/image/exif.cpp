#include "formats/image.h"

namespace quern {
namespace {

/// 0 past the end.
size_t number_at(std::string_view bytes, size_t offset, size_t size, bool big_endian = true) {
    size_t value = 0;
    for (size_t i = 0; i < size && offset + size <= bytes.size(); ++i)
        value = value << 8 | static_cast<uint8_t>(bytes[offset + (big_endian ? i : size - 1 - i)]);
    return value;
}

int32_t tiff_orientation(std::string_view tiff) {
    constexpr size_t orientation_tag = 0x112;
    const bool big_endian = tiff.starts_with("MM");
    const size_t directory = number_at(tiff, 4, 4, big_endian);
    for (size_t i = 0; i < number_at(tiff, directory, 2, big_endian); ++i) {
        const size_t entry = directory + 2 + 12 * i;
        const size_t value = number_at(tiff, entry + 8, 2, big_endian);
        if (number_at(tiff, entry, 2, big_endian) == orientation_tag && value >= 1 && value <= 8)
            return static_cast<int32_t>(value);
    }
    return 1;
}

}  // namespace

int32_t jpeg_orientation(std::string_view bytes) {
    constexpr size_t exif_marker = 0xffe1;
    constexpr size_t scan_marker = 0xffda;
    constexpr std::string_view signature("Exif\0\0", 6);
    for (size_t at = 2; at + 4 <= bytes.size() && number_at(bytes, at, 2) != scan_marker;
         at += 2 + number_at(bytes, at + 2, 2)) {
        const std::string_view segment = bytes.substr(at + 4, number_at(bytes, at + 2, 2));
        if (number_at(bytes, at, 2) == exif_marker && segment.starts_with(signature))
            return tiff_orientation(segment.substr(signature.size()));
    }
    return 1;
}

}  // namespace quern
