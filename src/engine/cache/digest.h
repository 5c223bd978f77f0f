#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "engine/settings.h"

namespace quern {

class ModelFile;
class Runner;

struct Digest {
    uint64_t high = 0;
    uint64_t low = 0;

    auto operator<=>(const Digest&) const = default;

    /// The digest of what this one covers, followed by `bytes`.
    Digest extended(std::span<const std::byte> bytes) const;
    std::string hex() const;
};

/// Covers all that cached pages and states depend on: the files of the model and its drafter as they are now, and the
/// KV types.
Digest cache_identity(const ModelFile& file, const EngineSettings& settings, const Runner& runner);

/// It changes when the file does.
Digest file_identity(const ModelFile& file);

}  // namespace quern
