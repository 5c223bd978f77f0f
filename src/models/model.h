#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "device/operations.h"
#include "models/cache_group.h"
#include "models/partition.h"

namespace quern {

class Builder;
class NgramTable;

/// A layer as plain code, which reads the residual stream and adds to it through the builder.
using LayerCode = std::function<void(Builder&)>;

/// What a layer asks of the builder. On a device that holds a slice of the layer, these are the slice's.
struct LayerNeeds {
    struct Cache {
        /// Without pages or types yet.
        KvCache shape;
        /// Counted among the KV heads of the whole layer.
        int64_t first_head = 0;
        CacheGroup group;
        /// Whether each page has one of op::SelectBlocks beside it.
        bool has_index = false;
        int32_t query_heads = 0;

        /// Whether every query reads every earlier tile.
        bool is_read_whole() const { return group.kind == CacheGroup::Kind::full && !has_index; }
    };
    struct State {
        /// Counted among the heads of the whole layer.
        Ranges heads;
        uint64_t head_bytes = 0;

        uint64_t bytes() const { return count_of(heads) * head_bytes; }
    };

    std::optional<Cache> cache;
    /// The shape and group of the earlier layer's cache that it reads in place of its own.
    std::optional<Cache> borrowed_cache;
    std::optional<State> state;
    /// Of an op::TokenRing, which lies before its recurrent state.
    uint64_t ring_bytes = 0;
    /// The host looks up each row's n-grams here, before the pass.
    std::shared_ptr<const NgramTable> ngrams;
    int32_t projected_width = 0;
    int32_t mixed_width = 0;
    /// Of the plain rows beside the residual stream.
    int32_t side_width = 0;
    /// Whether it reads a KV cache or an input that an earlier layer has left on the device.
    bool reads_earlier_layers = false;
    /// Whether it keeps its input for later layers.
    bool keeps_input = false;
    bool adds_aside = false;
    /// The experts that a row chooses, with the shared one; 0 without experts.
    int32_t choices = 0;
    /// How often it adds to the residual stream. Under a split by tensor, each time takes an all-reduce.
    int32_t additions = 0;
};

struct Layer {
    /// Runs the code once, to find what it needs.
    explicit Layer(LayerCode layer_code);

    LayerCode code;
    LayerNeeds needs;
    /// The weights that one row is multiplied by, without a router's.
    double active_weights = 0;
};

/// As much of a model as one device holds.
struct Model {
    Partition partition;
    int32_t first_layer = 0;
    /// It has its shape even on a device that does not hold it.
    Matrix embedding;
    std::vector<Layer> layers;
    /// If not 0, it has so many residual streams, and its last layer mixes them in place of a final norm.
    int32_t streams = 0;
    op::NormWeights final_norm;
    Matrix head;
    /// The tokens of `head`, if every device has some.
    std::optional<Range> head_slice;
    /// If the cap is not 0, a logit z becomes cap tanh(scale z / cap).
    float logit_cap = 0;
    float logit_scale = 1;
    int32_t trained_context = 0;
    /// Whether, in layers with a window, an image's cells also see its later ones.
    bool has_bidirectional_images = false;

    // The most that any layer needs.
    int32_t projected_width() const;
    int32_t mixed_width() const;
    int32_t side_width() const;
    int32_t choices() const;
    bool keeps_input() const;
    bool adds_aside() const;
    /// Null if none of its layers has one.
    const NgramTable* ngrams() const;
    /// Whether its layers can lie on different devices.
    bool splits_by_layer() const;

    int32_t additions() const;
    int32_t recurrent_layers() const;
    /// Of one sequence; 0 if the model has attention only.
    uint64_t state_bytes() const;
    /// One for each attention layer that has its own.
    std::vector<LayerNeeds::Cache> caches() const;
    /// The groups of all its layers, in order and each once.
    std::set<CacheGroup> cache_groups() const;

    int32_t width() const { return embedding.columns; }
    int32_t vocabulary() const { return embedding.rows; }
};

}  // namespace quern
