#include "base/files.h"

#include <filesystem>
#include <random>
#include <utility>

#include "base/fail.h"

namespace quern {

namespace {

std::filesystem::file_status status_of(const std::string& path) {
    std::error_code unknown;
    return std::filesystem::status(path, unknown);
}

/// Beside the final path, because a rename is atomic only within one file system.
std::string partial_path(const std::string& path) {
    if (exists(status_of(path)) && !is_file(path)) fail("cannot write {}: it exists and is not a regular file", path);
    return fmt::format("{}.{:08x}.partial", path, std::random_device()());
}

}  // namespace

bool is_file(const std::string& path) {
    return is_regular_file(status_of(path));
}

bool is_folder(const std::string& path) {
    return is_directory(status_of(path));
}

std::string read_text_file(const std::string& path) {
    constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
    std::string text = read_file(path);
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) fail("{} is UTF-16; save it as UTF-8", path);
    size_t kept = 0;
    for (size_t i = text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0; i < text.size(); ++i) {
        if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
    }
    text.resize(kept);
    return text;
}

AtomicFile::AtomicFile(std::string path, OutputFile::Access access)
    : path_(std::move(path)), partial_(partial_path(path_), access) {
    partial_.clear();
}

AtomicFile::~AtomicFile() {
    std::error_code gone;
    if (!committed_) std::filesystem::remove(partial_.path(), gone);
}

void AtomicFile::commit() {
    partial_.sync();
    std::error_code error;
    std::filesystem::rename(partial_.path(), path_, error);
    if (error) fail("cannot create {}: {}", path_, error.message());
    committed_ = true;
}

}  // namespace quern
