#include "chat/image_reader.h"

#include <filesystem>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/paths.h"
#include "base/units.h"
#include "formats/hub.h"
#include "formats/printable.h"

namespace quern {
namespace {

constexpr uint64_t most_fetched_bytes = 64 * mebibyte;
constexpr uint64_t kept_largest_images = 8;

std::string scheme_of(const std::string& url) {
    return ascii_upper(url.substr(0, std::min<size_t>(url.find(':'), 8)));
}

}  // namespace

ImageReader::ImageReader(const ChatSettings& settings, int32_t least_tokens, int32_t most_tokens)
    : settings_(settings),
      least_tokens_(std::min(least_tokens, most_tokens)),
      most_tokens_(most_tokens),
      recent_(kept_largest_images * most_tokens * image_cell * image_cell * 3) {}

std::string ImageReader::fetch(const std::string& url) const {
    if (const std::string scheme = scheme_of(url); scheme == "HTTP" || scheme == "HTTPS") {
        if (!settings_.fetches_images)
            fail("this server fetches no image URL without --fetch-images; send the image as a data URL");
        return fetch_url(url, most_fetched_bytes);
    }
    constexpr std::string_view local = "file://";
    if (!url.starts_with(local)) fail("an image must be a data URL with base64, not '{}'", printable(url));
    if (settings_.media_folder.empty())
        fail("this server reads no image file without --media-path; send the image as a data URL");
    namespace fs = std::filesystem;
    std::error_code absent;
    const fs::path folder = fs::canonical(settings_.media_folder, absent);
    if (absent) fail("the folder of --media-path cannot be read: {}", absent.message());
    const fs::path file = fs::canonical(folder / url.substr(local.size()), absent);
    if (absent || !lies_in(folder, file) || !fs::is_regular_file(file))
        fail("there is no image '{}' under --media-path", printable(url));
    if (fs::file_size(file) > most_fetched_bytes)
        fail("the image file is larger than {}", format_bytes(most_fetched_bytes));
    return read_file(file.string());
}

PromptImage ImageReader::read(const MessageImage& given) const {
    if (most_tokens_ == 0)
        fail("the model was loaded without a vision projector, so it takes no images; give --mmproj");
    const bool in_base64 = !given.is_content && scheme_of(*given.source) == "DATA";
    const std::string fetched = given.is_content || in_base64 ? "" : fetch(*given.source);
    const std::string_view source = given.is_content || in_base64 ? *given.source : fetched;
    const Digest key = Digest{}.extended(std::as_bytes(std::span(source)));
    std::unique_lock lock(mutex_);
    if (const auto known = recent_.find(key)) return *known;
    // The lock stays, since each decoding may take 256 MB.
    const auto image = std::make_shared<const Image>(fit_to_cells(
        in_base64 ? decode_image(decode_base64(source.substr(source.find(',') + 1))) : decode_image(source),
        least_tokens_, most_tokens_));
    const Digest size{static_cast<uint64_t>(image->width), static_cast<uint64_t>(image->height)};
    return *recent_.add(key, {image, size.extended(std::as_bytes(std::span(image->rgb)))}, image->rgb.size());
}

}  // namespace quern
