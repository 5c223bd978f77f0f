#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace quern {

inline constexpr int64_t most_image_pixels = 64'000'000;
/// The side of the square that becomes one token.
inline constexpr int32_t image_cell = 32;

struct Image {
    int32_t width = 0;
    int32_t height = 0;
    std::vector<uint8_t> rgb;

    int32_t rows() const { return height / image_cell; }
    int32_t columns() const { return width / image_cell; }
    int32_t tokens() const { return rows() * columns(); }
};

/// PNG, JPEG, WebP or GIF, upright and on white. Anything else is an Error that says why.
Image decode_image(std::string_view bytes);

/// The EXIF orientation of a JPEG file, from 1 to 8.
int32_t jpeg_orientation(std::string_view bytes);

/// Stretched to whole cells, as transformers does it.
Image fit_to_cells(Image image, int32_t least_tokens, int32_t most_tokens);

/// White space is skipped.
std::string decode_base64(std::string_view text);

}  // namespace quern
