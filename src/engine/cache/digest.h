#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace quern {

struct Digest {
    uint64_t high = 0;
    uint64_t low = 0;

    auto operator<=>(const Digest&) const = default;

    /// The digest of what this one covers, followed by `bytes`.
    Digest extended(std::span<const std::byte> bytes) const;
    std::string hex() const;
};

}  // namespace quern
