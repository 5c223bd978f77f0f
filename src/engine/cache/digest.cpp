#include "engine/cache/digest.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <array>
#include <filesystem>
#include <set>

#include "engine/runner.h"
#include "formats/gguf_reader.h"
#include "formats/model_file.h"

namespace quern {
namespace {

std::set<std::filesystem::path> files_of(const std::string& path) {
    std::set<std::filesystem::path> files;
    if (std::filesystem::is_directory(path)) {
        for (const auto& entry : std::filesystem::directory_iterator(path)) files.insert(entry.path());
    } else if (const auto name = SplitName::parse(path)) {
        for (int32_t part = 1; part <= name->count; ++part) files.insert(name->part(part));
    } else {
        files.insert(path);
    }
    std::erase_if(files, [](const auto& file) { return !std::filesystem::is_regular_file(file); });
    return files;
}

}  // namespace

Digest Digest::extended(std::span<const std::byte> bytes) const {
    const XXH128_hash_t own = XXH3_128bits(bytes.data(), bytes.size());
    const std::array joined{high, low, own.high64, own.low64};
    const XXH128_hash_t both = XXH3_128bits(joined.data(), sizeof joined);
    return {both.high64, both.low64};
}

std::string Digest::hex() const {
    return fmt::format("{:016x}{:016x}", high, low);
}

namespace {

std::string description_of(const ModelFile& file) {
    std::string description;
    // Hashing the weights themselves would add seconds to every start.
    for (const auto& path : files_of(file.path())) {
        description +=
            fmt::format("{} {} {}\n", std::filesystem::canonical(path).string(), std::filesystem::file_size(path),
                        std::filesystem::last_write_time(path).time_since_epoch().count());
    }
    for (const TensorInfo& tensor : file.tensors()) {
        description += fmt::format("{} {} {}\n", tensor.name, type_info(tensor.type).name, tensor.values());
    }
    return description;
}

}  // namespace

Digest file_identity(const ModelFile& file) {
    const std::string description = description_of(file);
    return Digest{}.extended(std::as_bytes(std::span(description)));
}

Digest cache_identity(const ModelFile& file, const EngineSettings& settings, const Runner& runner) {
    std::string description = fmt::format("{} {} {}\n{}", type_info(runner.capacity().key_type).name,
                                          type_info(runner.capacity().value_type).name,
                                          settings.device_options.eight_bit_products, description_of(file));
    if (const DraftingChoice& drafting = runner.drafting(); drafting.kind != DrafterKind::none) {
        description += fmt::format("{} {}\n{}", name_of(drafting.kind), runner.networks().sparse_history,
                                   drafting.file ? description_of(*drafting.file) : "");
    }
    return Digest{}.extended(std::as_bytes(std::span(description)));
}

}  // namespace quern
