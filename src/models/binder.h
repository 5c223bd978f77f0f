#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/operations.h"
#include "models/weights.h"

namespace quern {

/// One of several matrices that read the same input.
struct Projection {
    std::string_view name;
    int64_t rows = 0;
    /// The rows that this device holds.
    Ranges held;
};

/// Reads a file's keys, and places its tensors, by the short names that GGUF gives them within a model or a layer.
class Binder {
public:
    explicit Binder(Weights& weights);

    Weights& weights() { return weights_; }
    const Metadata& metadata() const { return weights_.file().metadata(); }
    /// A key without the architecture's prefix, in full.
    std::string key(std::string_view name) const;
    /// A positive integer key. Without a fallback it must be present.
    int32_t size(std::string_view name, std::optional<int32_t> fallback = {}) const;
    /// The same, for a key that may list a value for each layer.
    int32_t size_in(int32_t layer, std::string_view name) const;
    /// As `size`, but it may be 0, as it is if absent.
    int32_t count(std::string_view name) const;
    /// A key that is finite and not negative.
    float number(std::string_view name, float fallback) const;

    float epsilon() const { return epsilon_; }
    int32_t width() const { return width_; }
    /// Without MTP layers, which follow these.
    int32_t layers() const { return layers_; }

    static std::string tensor_name(int32_t layer, std::string_view name);
    /// These names end in their suffix, such as ".weight". The others here do not.
    bool has(int32_t layer, std::string_view name) const { return weights_.has(tensor_name(layer, name)); }
    Address floats(int32_t layer, std::string_view name, int64_t count, const Ranges& part = {});

    Matrix matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, const Part& part = {},
                  int64_t experts = 1);
    /// A file has either a tensor for each of `parts`, or the tensor `joined` with all their rows in this order.
    /// They are as wide as the model, unless `columns` says otherwise.
    std::vector<Matrix> projections(int32_t layer, std::string_view joined, const std::vector<Projection>& parts,
                                    bool on_host, int64_t experts = 1, std::optional<int32_t> columns = {});
    /// Their biases side by side, with zeros for any that is missing. Empty if all are.
    Address biases(int32_t layer, std::string_view joined, const std::vector<Projection>& parts);
    /// `matrix` with that part of the bias of the tensor `name`, which has `count` values. `in_host_memory` says
    /// that the matrix lies there, which one behind a cache does without being `on_host`.
    op::Linear with_bias(const Matrix& matrix, int32_t layer, std::string_view name, int64_t count,
                         const Ranges& part = {}, bool in_host_memory = false);

    /// As wide as the model, unless `count` says otherwise.
    op::NormWeights norm(int32_t layer, std::string_view name, std::optional<int32_t> count = {});
    /// Of no layer.
    op::NormWeights norm(const std::string& name) { return {weights_.floats(name + ".weight", width_), epsilon_}; }
    /// From a tensor named in full, whose values are multiplied by `factor`.
    op::NormWeights scaled_norm(const std::string& tensor, int32_t count, float factor);

    /// This device's part of `count` units, such as heads. A unit is `columns` columns of each of `outputs`, the
    /// matrices that end the block, and those can be cut only between their blocks of quantised values.
    Range slice(int32_t layer, int64_t count, int64_t columns, std::initializer_list<std::string_view> outputs) const;
    // Whether the plan keeps these matrices of the layer in the host's memory.
    bool mixer_on_host(int32_t layer) const;
    bool feed_forward_on_host(int32_t layer) const;

    /// Fails on a tensor of the layer that nothing has asked for: without it the results would be silently wrong.
    void require_all_bound(int32_t layer) const;

private:
    std::string epsilon_key() const;

    Weights& weights_;
    int32_t width_;
    int32_t layers_;
    float epsilon_;
};

}  // namespace quern
