#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/model.h"
#include "models/weights.h"

namespace quern {

/// One of several matrices that read the same input.
struct Projection {
    std::string_view name;
    int64_t rows = 0;
    /// The rows that this device holds.
    Ranges held;
};

/// What the architectures share: their common keys, and the parts that they name alike.
class Binder {
public:
    explicit Binder(Weights& weights);

    /// A key without the architecture's prefix, in full.
    std::string key(std::string_view name) const;
    const Metadata& metadata() const { return weights_.file().metadata(); }
    /// A positive integer key. Without a fallback it must be present.
    int32_t size(std::string_view name, std::optional<int32_t> fallback = {}) const;

    int32_t width() const { return width_; }
    /// Without those of an MTP head.
    int32_t layers() const { return layers_; }
    Weights& weights() { return weights_; }

    static std::string tensor_name(int32_t layer, std::string_view name);
    Matrix matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, const Part& part = {});
    /// The same for a matrix of the mixer, which the placement may keep on the host.
    Matrix mixer_matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, Part part);
    /// A file has either a tensor for each of `parts`, or the tensor `joined` with all their rows in this order.
    std::vector<Matrix> projections(int32_t layer, std::string_view joined, const std::vector<Projection>& parts,
                                    bool on_host, int64_t experts = 1);
    bool mixer_on_host(int32_t layer) const;
    /// Fails on a tensor of the layer that nothing has asked for: without it the results would be silently wrong.
    void require_all_bound(int32_t layer) const;
    /// The layers that the device holds.
    Range own_layers() const { return weights_.share().layers(layers_); }
    /// The device's part of `count` things, each of which is `columns` of the matrices that end their part of the
    /// layer.
    Range slice(int32_t layer, int64_t count, int64_t columns, std::initializer_list<std::string_view> outputs) const;
    op::NormWeights norm(int32_t layer, std::string_view name, int32_t count);
    /// As wide as the model, and of no layer.
    op::NormWeights norm(const std::string& tensor) { return {weights_.floats(tensor, width_), epsilon_}; }

    /// All but the layers.
    Model frame();
    op::Rope rope(bool adjacent_pairs);
    /// The mixer's side of an attention layer. Biases and head norms are taken where the file has them.
    void bind_attention(Layer& layer, int32_t index, const op::Rope& rope, bool gated);
    void bind_ffn(Layer& layer, int32_t index, std::string_view norm_name);

private:
    void bind_experts(Layer& layer, int32_t index, bool on_host);
    op::FeedForward feed_forward(int32_t index, std::string_view suffix, int32_t inner, Range own, bool on_host);
    Address attention_bias(int32_t index, const std::vector<Projection>& parts);
    int32_t kv_heads_of(int32_t index) const;

    Weights& weights_;
    int32_t width_;
    int32_t layers_;
    int32_t heads_;
    int32_t head_size_;
    float epsilon_;
};

Model bind_qwen35(Binder& binder);
Model bind_dense(Binder& binder);

}  // namespace quern
