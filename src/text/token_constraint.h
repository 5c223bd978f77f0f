#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace quern {

/// Says which tokens may come next in one generation. Used by one thread at a time.
class TokenConstraint {
public:
    virtual ~TokenConstraint() = default;

    /// Writes the mask as op::Sample takes it: bit t % 32 of word t / 32 allows token t. Unless the text is free,
    /// tokens past the tokenizer's last are not allowed, and end tokens only where the output is complete. It is the
    /// one method that may be slow. Throws an Error if the grammar passes a limit, which should fail this generation
    /// alone.
    virtual void fill_mask(std::span<uint32_t> mask) = 0;
    /// Advances past a token. If the mask did not allow it, returns false and changes nothing. It never waits for a
    /// mask.
    virtual bool accept(int32_t token) = 0;
    /// Whether any token is known to be allowed next, as in the text before a call. Such a token needs no mask. It may
    /// turn true at any time, when this or another generation computes the mask.
    virtual bool is_free() const { return false; }
    /// Whether the output may end here, which it may not inside a call.
    virtual bool is_complete() const { return true; }
    /// A cheap, independent copy, for walking along a draft.
    virtual std::unique_ptr<TokenConstraint> clone() const = 0;
};

}  // namespace quern
