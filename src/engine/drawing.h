#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "engine/events.h"
#include "engine/request.h"
#include "engine/runner.h"

namespace quern {

/// All that decides one request's next token beside the logits: penalties, biases, its constraint and its reasoning
/// budget.
class Drawing {
public:
    /// The request must outlive this.
    explicit Drawing(const Request& request);

    /// Without its mask and adjustments. A drafter draws with this too, and so meets the same random numbers.
    SampleRequest request_at(int32_t position) const;
    /// Whether a draw depends on the tokens before it.
    bool needs_tokens() const { return penalises() || needs_mask(); }
    /// Whether the tokens accepted since `add_to` have left free text. Its other draws had no masks, and are void.
    bool has_left_free_text() const { return !masked_ && needs_mask(); }
    /// Appends the draw that follows `tokens`, the whole sequence so far, and one after each draft. Returns how many of
    /// the drafts can be accepted; the draws after the others are only there to keep the count.
    int32_t add_to(Draws& draws, std::span<const int32_t> tokens, std::span<const int32_t> drafts, int32_t vocabulary);
    /// Returns the token to go on with, which is the drawn one unless the reasoning must end.
    int32_t accept(int32_t drawn);

private:
    struct Adjustments {
        std::map<int32_t, LogitAdjustment> by_token;
        size_t counted = 0;
    };

    bool penalises() const;
    bool needs_mask() const { return request_.constraint && !request_.constraint->is_free(); }
    /// Counts the tokens and then the drafts.
    void count(Adjustments& adjustments, std::span<const int32_t> tokens, std::span<const int32_t> drafts) const;

    const Request& request_;
    /// The penalties count the tokens from this position on.
    size_t first_counted_;
    Adjustments adjustments_;
    bool masked_ = false;
    bool first_ = true;
    bool reasoning_;
    int32_t reasoning_tokens_ = 0;
    std::span<const int32_t> forced_;
};

/// Fills in the token's log probability and the `count` best, from the model's own logits.
void add_probabilities(GeneratedToken& generated, std::span<const float> logits, int32_t count);

}  // namespace quern
