#include <openssl/evp.h>
#include <png.h>
#include <webp/decode.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <memory>
// libjpeg's headers need <cstdio> before them, and this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#define STB_IMAGE_IMPLEMENTATION
#define STBI_ONLY_GIF
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#if __has_include(<stb/stb_image.h>)
#include <stb/stb_image.h>
#else
#include <stb_image.h>  // where vcpkg puts it
#endif

#include "base/fail.h"
#include "formats/image.h"

namespace quern {
namespace {

/// Each scan of a progressive file visits every block. Real files have about ten.
constexpr int most_jpeg_scans = 500;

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

/// libpng and libjpeg report a fault by a jump, so a step must own nothing that needs destroying.
struct Escape {
    std::jmp_buf place{};
    char reason[JMSG_LENGTH_MAX]{};

    [[noreturn]] void jump(std::string_view why) {
        reason[why.copy(reason, sizeof reason - 1)] = 0;
        std::longjmp(place, 1);
    }

    void guard(const char* kind, const auto& step) {
        if (setjmp(place) != 0) fail("the {} image is damaged: {}", kind, reason);
        step();
    }
};

/// libpng's simplified reader would apply the file's gamma, which transformers does not.
Image decode_png(std::string_view bytes) {
    Escape escape;
    struct Reader {
        png_structp png;
        png_infop info = png_create_info_struct(png);
        ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
    } const reader{png_create_read_struct(
        PNG_LIBPNG_VER_STRING, &escape,
        [](png_structp png, const char* why) { static_cast<Escape*>(png_get_error_ptr(png))->jump(why); },
        [](png_structp /*png*/, const char* /*warning*/) {})};
    png_set_read_fn(reader.png, &bytes, [](png_structp png, png_bytep into, size_t count) {
        auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
        if (rest.size() < count) png_error(png, "the file is cut short");
        rest.remove_prefix(rest.copy(reinterpret_cast<char*>(into), count));
    });
    escape.guard("PNG", [&] { png_read_info(reader.png, reader.info); });
    Image image = blank(png_get_image_width(reader.png, reader.info), png_get_image_height(reader.png, reader.info), 4);
    escape.guard("PNG", [&] {
        png_set_expand(reader.png);
        png_set_scale_16(reader.png);
        png_set_gray_to_rgb(reader.png);
        png_set_add_alpha(reader.png, 0xff, PNG_FILLER_AFTER);
        const int64_t passes = png_set_interlace_handling(reader.png);
        png_read_update_info(reader.png, reader.info);
        for (int64_t row = 0; row < passes * image.height; ++row)
            png_read_row(reader.png, &image.rgb[row % image.height * image.width * 4], nullptr);
    });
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

[[noreturn]] void leave_jpeg(j_common_ptr jpeg) {
    char why[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, why);
    static_cast<Escape*>(jpeg->client_data)->jump(why);
}

Image decode_jpeg(std::string_view bytes) {
    Escape escape;
    jpeg_error_mgr errors{};
    jpeg_decompress_struct jpeg{.err = jpeg_std_error(&errors), .client_data = &escape};
    errors.error_exit = leave_jpeg;
    // Cameras leave harmless oddities, but a file that is cut short has lost part of its picture.
    errors.emit_message = [](j_common_ptr codec, int /*level*/) {
        if (codec->err->msg_code == JWRN_JPEG_EOF || codec->err->msg_code == JWRN_HIT_MARKER) leave_jpeg(codec);
    };
    jpeg_progress_mgr progress{.progress_monitor = [](j_common_ptr codec) {
        if (reinterpret_cast<j_decompress_ptr>(codec)->input_scan_number > most_jpeg_scans)
            static_cast<Escape*>(codec->client_data)->jump("it has too many scans");
    }};
    const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> owned(&jpeg,
                                                                                            jpeg_destroy_decompress);
    escape.guard("JPEG", [&] {
        jpeg_create_decompress(&jpeg);
        jpeg.progress = &progress;
        jpeg_mem_src(&jpeg, unsigned_data(bytes), bytes.size());
        jpeg_read_header(&jpeg, TRUE);
    });
    const bool inks = jpeg.out_color_space == JCS_CMYK;
    if (!inks) jpeg.out_color_space = JCS_RGB;
    Image image = blank(jpeg.image_width, jpeg.image_height, inks ? 4 : 3);
    escape.guard("JPEG", [&] {
        jpeg_start_decompress(&jpeg);
        while (jpeg.output_scanline < jpeg.output_height) {
            JSAMPROW row = &image.rgb[size_t{jpeg.output_scanline} * image.width * jpeg.output_components];
            jpeg_read_scanlines(&jpeg, &row, 1);
        }
    });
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

/// The first frame.
Image decode_gif(std::string_view bytes) {
    const auto size = static_cast<int>(std::min<size_t>(bytes.size(), INT32_MAX));
    int width = 0;
    int height = 0;
    if (stbi_info_from_memory(unsigned_data(bytes), size, &width, &height, nullptr) == 0 ||
        width * int64_t{height} == 0)
        fail("the GIF image is damaged");
    Image image = blank(width, height, 4);
    const std::unique_ptr<stbi_uc, decltype(&stbi_image_free)> pixels(
        stbi_load_from_memory(unsigned_data(bytes), size, &width, &height, nullptr, 4), stbi_image_free);
    if (!pixels) fail("the GIF image is damaged");
    std::copy_n(pixels.get(), image.rgb.size(), image.rgb.begin());
    return on_white(std::move(image));
}

}  // namespace

Image decode_image(std::string_view bytes) {
    if (bytes.starts_with("\x89PNG")) return decode_png(bytes);
    if (bytes.starts_with("\xff\xd8")) return decode_jpeg(bytes);
    if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes);
    if (bytes.starts_with("GIF8")) return decode_gif(bytes);
    fail("the image is not a PNG, JPEG, WebP or GIF file");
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
