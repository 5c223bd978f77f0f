#pragma once

#include <compare>
#include <cstdint>

namespace quern {

/// Layers that remember a sequence in the same way. Each group has a pool of its own.
struct CacheGroup {
    enum class Kind : uint8_t {
        /// KV pages for every token. Sequences share the pages of a common prefix.
        full,
        /// KV for the latest `window` tokens, in a ring of pages for each slot. It resumes from snapshots.
        window,
        /// A state of fixed size for each slot, which cannot be rewound. It resumes from snapshots.
        recurrent,
        /// The drafter's KV pages. They are shared like `full` ones, but a sparse history lacks some.
        drafter,
    };

    Kind kind = Kind::full;
    int32_t window = 0;

    static constexpr CacheGroup of_attention(int32_t window) {
        return {window > 0 ? Kind::window : Kind::full, window};
    }
    auto operator<=>(const CacheGroup&) const = default;
};

}  // namespace quern
