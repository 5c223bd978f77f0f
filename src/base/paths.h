#pragma once

#include <algorithm>
#include <filesystem>

namespace quern {

/// By their components alone: the caller sees to links and to steps up.
inline bool lies_in(const std::filesystem::path& folder, const std::filesystem::path& path) {
    return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace quern
