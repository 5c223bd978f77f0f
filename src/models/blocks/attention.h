#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/binder.h"
#include "models/builder.h"

namespace quern::block {

struct AttentionOptions {
    /// An RMS norm on each head of the queries and the keys.
    bool head_norms = false;
    /// The query projection also gives a sigmoid gate for each head's output.
    bool gated = false;
    /// RoPE turns channels (2j, 2j + 1) together, and not the two halves of a head.
    bool adjacent_rope_pairs = false;
    /// If not 0, a token sees only this many of the latest.
    int32_t window = 0;
    /// Otherwise a token also sees the later ones of its span.
    bool causal = true;
    /// Of the scores; 1 / sqrt(head size) if absent.
    std::optional<float> scale;
};

/// The layer's window, in a file that lists which of its layers have one. Otherwise 0.
int32_t sliding_window_of(const Binder& binder, int32_t layer);

/// Grouped-query attention with RoPE, and with biases where the file has them. It is sliced by KV head.
class Attention {
public:
    Attention(Binder& binder, int32_t layer, const AttentionOptions& options = {});

    BlockOutput operator()(Builder& builder, Activations input) const;
    /// Only extends the cache.
    void store(Builder& builder, Activations input) const;

private:
    /// Queries, keys and values. Empty in a slice without heads.
    std::vector<Matrix> projections_;
    op::Attention attention_;
    Matrix output_;
    int64_t first_kv_head_ = 0;
};

}  // namespace quern::block
