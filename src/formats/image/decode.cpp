#include <openssl/evp.h>
#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <memory>

#include "base/fail.h"
#include "formats/image.h"

namespace quern {
namespace {

const uint8_t* unsigned_data(std::string_view bytes) {
    return reinterpret_cast<const uint8_t*>(bytes.data());
}

Image blank(int64_t width, int64_t height, int32_t channels) {
    if (width * height > most_image_pixels || width < 1 || height < 1)
        fail("the image has {} x {} pixels, and the limit is {} megapixels", width, height,
             most_image_pixels / 1'000'000);
    return {static_cast<int32_t>(width), static_cast<int32_t>(height), std::vector<uint8_t>(width * height * channels)};
}

/// `mix` makes each colour of itself and the fourth channel.
void drop_fourth_channel(Image& image, const auto& mix) {
    const size_t pixels = image.rgb.size() / 4;
    for (size_t i = 0; i < pixels; ++i) {
        const int fourth = image.rgb[4 * i + 3];
        for (size_t c = 0; c < 3; ++c)
            image.rgb[3 * i + c] = static_cast<uint8_t>((mix(image.rgb[4 * i + c], fourth) + 127) / 255);
    }
    image.rgb.resize(3 * pixels);
}

Image on_white(Image image) {
    drop_fourth_channel(image, [](int colour, int alpha) { return colour * alpha + 255 * (255 - alpha); });
    return image;
}

Image decode_png(std::string_view bytes) {
    png_image png{.version = PNG_IMAGE_VERSION};
    const std::unique_ptr<png_image, decltype(&png_image_free)> owned(&png, png_image_free);
    if (png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()) == 0)
        fail("the PNG image is damaged: {}", png.message);
    png.format = PNG_FORMAT_RGBA;
    png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
    Image image = blank(png.width, png.height, 4);
    if (png_image_finish_read(&png, nullptr, image.rgb.data(), 0, nullptr) == 0)
        fail("the PNG image is damaged: {}", png.message);
    return on_white(std::move(image));
}

Image upright(Image stored, int32_t orientation) {
    if (orientation == 1) return stored;
    const bool transposed = orientation >= 5;
    const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
    const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    Image image = blank(transposed ? stored.height : stored.width, transposed ? stored.width : stored.height, 3);
    for (int64_t y = 0; y < image.height; ++y) {
        for (int64_t x = 0; x < image.width; ++x) {
            const int64_t column = transposed ? y : x;
            const int64_t row = transposed ? x : y;
            const int64_t source = (from_bottom ? stored.height - 1 - row : row) * stored.width +
                                   (from_right ? stored.width - 1 - column : column);
            std::copy_n(&stored.rgb[3 * source], 3, &image.rgb[3 * (y * image.width + x)]);
        }
    }
    return image;
}

Image decode_jpeg(std::string_view bytes) {
    const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
    const auto check = [&](int result) {
        if (result == 0) return;
        // Cameras leave harmless oddities, but a file that is cut short has lost part of its picture.
        const std::string_view reason = tjGetErrorStr2(decoder.get());
        if (tjGetErrorCode(decoder.get()) == TJERR_FATAL || reason.find("remature end") != std::string_view::npos)
            fail("the JPEG image is damaged: {}", reason);
    };
    int width = 0;
    int height = 0;
    int sampling = 0;
    int colours = 0;
    check(tjDecompressHeader3(decoder.get(), unsigned_data(bytes), bytes.size(), &width, &height, &sampling, &colours));
    const bool inks = colours == TJCS_CMYK || colours == TJCS_YCCK;
    Image image = blank(width, height, inks ? 4 : 3);
    check(tjDecompress2(decoder.get(), unsigned_data(bytes), bytes.size(), image.rgb.data(), width, 0, height,
                        inks ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS | TJFLAG_ACCURATEDCT));
    // Files hold inks inverted, as Photoshop writes them.
    if (inks) drop_fourth_channel(image, [](int colour, int key) { return colour * key; });
    return upright(std::move(image), jpeg_orientation(bytes));
}

Image decode_webp(std::string_view bytes) {
    WebPBitstreamFeatures features;
    if (WebPGetFeatures(unsigned_data(bytes), bytes.size(), &features) != VP8_STATUS_OK)
        fail("the WebP image is damaged");
    if (features.has_animation != 0) fail("the WebP image is an animation");
    Image image = blank(features.width, features.height, 4);
    if (WebPDecodeRGBAInto(unsigned_data(bytes), bytes.size(), image.rgb.data(), image.rgb.size(), 4 * image.width) ==
        nullptr)
        fail("the WebP image is damaged");
    return on_white(std::move(image));
}

}  // namespace

Image decode_image(std::string_view bytes) {
    if (bytes.starts_with("\x89PNG")) return decode_png(bytes);
    if (bytes.starts_with("\xff\xd8")) return decode_jpeg(bytes);
    if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes);
    fail("the image is not a PNG, JPEG or WebP file");
}

std::string decode_base64(std::string_view text) {
    const std::unique_ptr<EVP_ENCODE_CTX, decltype(&EVP_ENCODE_CTX_free)> decoder(EVP_ENCODE_CTX_new(),
                                                                                  EVP_ENCODE_CTX_free);
    std::string bytes(text.size(), 0);
    auto* next = reinterpret_cast<uint8_t*>(bytes.data());
    int first = 0;
    int rest = 0;
    EVP_DecodeInit(decoder.get());
    if (EVP_DecodeUpdate(decoder.get(), next, &first, unsigned_data(text), static_cast<int>(text.size())) < 0 ||
        EVP_DecodeFinal(decoder.get(), next + first, &rest) < 0) {
        fail("the image is not valid base64");
    }
    bytes.resize(first + rest);
    return bytes;
}

}  // namespace quern
