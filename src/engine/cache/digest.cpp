#include "engine/cache/digest.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <array>

namespace quern {

Digest Digest::extended(std::span<const std::byte> bytes) const {
    const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
    const std::array joined{high, low, hash.high64, hash.low64};
    const XXH128_hash_t both = XXH3_128bits(joined.data(), sizeof joined);
    return {both.high64, both.low64};
}

std::string Digest::hex() const {
    return fmt::format("{:016x}{:016x}", high, low);
}

}  // namespace quern
