#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/binder.h"
#include "models/blocks/indexer.h"
#include "models/builder.h"

namespace quern::block {

struct AttentionOptions {
    /// An RMS norm on each head of the queries and the keys.
    bool head_norms = false;
    /// One without weights on each head of the values.
    bool value_norm = false;
    /// The query projection also gives a sigmoid gate for each head's output.
    bool gated = false;
    /// Those gates come from the matrix attn_gate instead.
    bool gate_matrix = false;
    /// Without attn_v, the values start from the keys' projection.
    bool keys_may_be_values = false;
    bool sinks = false;
    bool output_bias = false;
    bool has_rope = true;
    /// RoPE turns channels (2j, 2j + 1) together, and not the two halves of a head.
    bool adjacent_rope_pairs = false;
    /// For a file with YaRN that does not say whether its ramp is widened to whole pairs.
    bool truncates_yarn = true;
    /// If not 0, a token sees only this many of the latest.
    int32_t window = 0;
    /// A layer with a window takes its head size and its RoPE from the keys that end in _swa.
    bool has_window_keys = false;
    /// Otherwise a token also sees the later ones of its span.
    bool causal = true;
    /// Of the scores; 1 / sqrt(head size) if absent.
    std::optional<float> scale;
    /// The layer has only queries, and reads the cache of this one: the latest before it that has one with its window.
    std::optional<int32_t> cache_layer;
    /// A token sees only the blocks that an Indexer selects.
    bool sparse = false;
};

/// The layer's window, or 0. A file lists which layers have one, or gives a period whose last layer has none. If it
/// does neither, `usual_period` applies, and without that no layer has one.
int32_t sliding_window_of(const Binder& binder, int32_t layer, int32_t usual_period = 0);

/// Grouped-query attention with RoPE, and with biases where the file has them. It is sliced by KV head.
class Attention {
public:
    Attention(Binder& binder, int32_t layer, const AttentionOptions& options = {});

    BlockOutput operator()(Builder& builder, Activations input) const;
    /// Only extends the cache.
    void store(Builder& builder, Activations input) const;

private:
    LayerNeeds::Cache needed_cache() const;
    KvCache cache_in(Builder& builder) const;

    /// Queries, and then such keys, values and gates as it has. Empty in a slice without heads.
    std::vector<Matrix> projections_;
    op::Attention attention_;
    op::Linear output_;
    std::optional<Indexer> indexer_;
    int64_t first_kv_head_ = 0;
};

}  // namespace quern::block
