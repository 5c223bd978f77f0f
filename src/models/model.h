#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "device/operations.h"
#include "models/share.h"

namespace quern {

class ModelFile;
class Weights;

struct Mixture {
    op::Route route;
    op::FeedForward experts;
};

/// x += mixer_output Mixer(projections N(x)), then x += down SwiGLU(gate, up; N(x)). The mixer has its weights and
/// widths, but no activations, cache or state yet. In a slice, the mixer or the feed-forward part may be empty.
struct Layer {
    /// Which of the whole layer's KV heads or value heads the mixer has.
    Ranges heads;
    op::NormWeights mixer_norm;
    std::vector<Matrix> projections;
    std::variant<op::Attention, op::DeltaNet> mixer;
    Matrix mixer_output;
    op::NormWeights ffn_norm;
    /// With a mixture, it is the shared expert.
    op::FeedForward ffn;
    std::optional<Mixture> mixture;

    int32_t projected_width() const;
    /// What a row costs, in weights.
    double weight_count() const;
};

/// As much of a model as one device holds.
struct Model {
    Share share;
    int32_t first_layer = 0;
    /// It has its shape even on a device that does not hold it.
    Matrix embedding;
    std::vector<Layer> layers;
    op::NormWeights final_norm;
    Matrix head;
    /// The tokens of `head`, if every device has some.
    std::optional<Range> head_slice;
    int32_t trained_context = 0;

    /// The widest that any layer's activations are.
    int32_t projected_width() const;
    int32_t mixed_width() const;
    /// That a row makes in a layer; 0 without experts.
    int32_t choices() const;
    int32_t delta_layers() const;
    /// Of one sequence; 0 if the model has attention only.
    uint64_t state_bytes() const;
    /// One for each attention layer, without pages or types yet.
    std::vector<KvCache> caches() const;

    int32_t width() const { return embedding.columns; }
    int32_t vocabulary() const { return embedding.rows; }
};

/// An Error that names the file's architecture, unless Quern runs it.
void require_known_architecture(const ModelFile& file);

/// Checks the file against its architecture and places its weights, without loading them.
Model bind_model(Weights& weights);

}  // namespace quern
