#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/speculation/acceptance.h"

namespace quern {

/// Drafts from a sequence itself: what followed the longest earlier match of its end, and of equals the latest. Each
/// new token shows whether the match was right, so it learns even while it is not used.
class ContextMatch {
public:
    /// Matches longer than this count as equal.
    static constexpr int32_t longest = 32;

    /// `tokens` extends those of the last call. A search is one scan of them, and only needed where a match breaks.
    void update(std::span<const int32_t> tokens);

    int32_t length() const { return length_; }
    /// For each of up to `count` drafts, the chance that it and all before it are right.
    std::vector<double> chances(int32_t count) const;
    std::vector<int32_t> drafts(std::span<const int32_t> tokens, int32_t count) const;

private:
    void search(std::span<const int32_t> tokens);

    size_t seen_ = 0;
    size_t source_ = 0;  ///< where the token after the match is
    int32_t length_ = 0;
    /// By the match's length: 1, 2 to 3, 4 to 7, and so on.
    std::array<Acceptance, 6> acceptance_;
};

}  // namespace quern
