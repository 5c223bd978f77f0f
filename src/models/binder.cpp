#include "models/binder.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "base/fail.h"
#include "formats/printable.h"
#include "formats/side_files.h"

namespace quern {
namespace {

constexpr int64_t largest_size = 1 << 24;

int64_t rows_of(const std::vector<Projection>& parts) {
    int64_t rows = 0;
    for (const Projection& part : parts) rows += part.rows;
    return rows;
}

Ranges shifted(Ranges ranges, int64_t offset) {
    for (Range& range : ranges) range.first += offset;
    return ranges;
}

}  // namespace

Binder::Binder(Weights& weights)
    : weights_(weights),
      width_(size("embedding_length")),
      layers_(size("block_count")),
      epsilon_(static_cast<float>(metadata().number(epsilon_key()))) {
    // An assistant's file has no other layers for them to follow.
    const int64_t mtp_layers =
        is_gemma4_assistant(weights.file()) ? 0 : metadata().find_integer(key("nextn_predict_layers")).value_or(0);
    if (mtp_layers < 0 || mtp_layers >= layers_) {
        fail("{} is {} in a model of {} blocks", key("nextn_predict_layers"), mtp_layers, layers_);
    }
    layers_ -= static_cast<int32_t>(mtp_layers);
    if (!(epsilon_ > 0 && epsilon_ < 1)) fail("{} is {}", epsilon_key(), epsilon_);
}

std::string Binder::epsilon_key() const {
    const std::string usual = key("attention.layer_norm_rms_epsilon");
    // Early files of Nemotron-H have only this one.
    const std::string other = key("attention.layer_norm_epsilon");
    return !metadata().contains(usual) && metadata().contains(other) ? other : usual;
}

std::string Binder::key(std::string_view name) const {
    return fmt::format("{}.{}", weights_.file().architecture(), name);
}

int32_t Binder::size(std::string_view name, std::optional<int32_t> fallback) const {
    if (fallback && !metadata().contains(key(name))) return *fallback;
    const int64_t value = metadata().integer(key(name));
    if (value < 1 || value > largest_size) fail("{} is {}, outside 1 to {}", key(name), value, largest_size);
    return static_cast<int32_t>(value);
}

int32_t Binder::size_in(int32_t layer, std::string_view name) const {
    const auto listed = metadata().integers(key(name));
    if (listed.size() <= 1) return size(name);
    if (layer >= std::ssize(listed)) fail("{} has {} entries, and none for layer {}", key(name), listed.size(), layer);
    if (listed[layer] < 1 || listed[layer] > largest_size)
        fail("{} is {} for layer {}, outside 1 to {}", key(name), listed[layer], layer, largest_size);
    return static_cast<int32_t>(listed[layer]);
}

int32_t Binder::count(std::string_view name) const {
    return metadata().find_integer(key(name)).value_or(0) == 0 ? 0 : size(name);
}

float Binder::number(std::string_view name, float fallback) const {
    const auto value = static_cast<float>(metadata().find_number(key(name)).value_or(fallback));
    if (!(value >= 0) || !std::isfinite(value)) fail("{} is {}", key(name), value);
    return value;
}

std::string Binder::tensor_name(int32_t layer, std::string_view name) {
    return fmt::format("blk.{}.{}", layer, name);
}

Address Binder::floats(int32_t layer, std::string_view name, int64_t count, const Ranges& part) {
    return weights_.floats(tensor_name(layer, name), count, part);
}

Matrix Binder::matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, const Part& part,
                      int64_t experts) {
    return weights_.matrix(tensor_name(layer, name) + ".weight", columns, rows, part, experts);
}

std::vector<Matrix> Binder::projections(int32_t layer, std::string_view joined, const std::vector<Projection>& parts,
                                        bool on_host, int64_t experts, std::optional<int32_t> columns) {
    const bool is_joined = weights_.has(tensor_name(layer, joined) + ".weight");
    std::vector<Matrix> matrices;
    int64_t first_row = 0;
    for (const Projection& part : parts) {
        const Part held{shifted(part.held, is_joined ? first_row : 0), {}, on_host};
        matrices.push_back(is_joined ? matrix(layer, joined, columns.value_or(width_), rows_of(parts), held, experts)
                                     : matrix(layer, part.name, columns.value_or(width_), part.rows, held, experts));
        first_row += part.rows;
    }
    return matrices;
}

Address Binder::biases(int32_t layer, std::string_view joined, const std::vector<Projection>& parts) {
    const std::string joined_name = tensor_name(layer, joined) + ".bias";
    std::vector<Weights::Floats> readers;
    bool found = weights_.has(joined_name);
    int64_t first_row = 0;
    int64_t held_rows = 0;
    for (const Projection& part : parts) {
        const std::string name = tensor_name(layer, part.name) + ".bias";
        if (weights_.has(joined_name)) {
            readers.push_back(weights_.later(joined_name, rows_of(parts), shifted(part.held, first_row)));
        } else if (weights_.has(name)) {
            readers.push_back(weights_.later(name, part.rows, part.held));
            found = true;
        } else {
            readers.emplace_back([rows = count_of(part.held)] { return std::vector<float>(rows); });
        }
        first_row += part.rows;
        held_rows += count_of(part.held);
    }
    if (!found) return {};
    return weights_.constant(held_rows, [readers] {
        std::vector<float> values;
        for (const auto& read : readers) std::ranges::copy(read(), std::back_inserter(values));
        return values;
    });
}

op::Linear Binder::with_bias(const Matrix& matrix, int32_t layer, std::string_view name, int64_t count,
                             const Ranges& part, bool in_host_memory) {
    const std::string bias = tensor_name(layer, name) + ".bias";
    const int64_t held = part.empty() ? count : count_of(part);
    const Weights::Floats values = weights_.later(bias, count, part);
    return {matrix, weights_.constant(held, values),
            matrix.on_host || in_host_memory ? weights_.constant(held, values, true) : Address{}};
}

op::NormWeights Binder::scaled_norm(const std::string& tensor, int32_t count, float factor) {
    const auto scaled = [factor, read = weights_.later(tensor, count)] {
        std::vector<float> values = read();
        for (float& value : values) value *= factor;
        return values;
    };
    return {weights_.constant(count, scaled), epsilon_};
}

op::NormWeights Binder::norm(int32_t layer, std::string_view name, std::optional<int32_t> count) {
    return {weights_.floats(tensor_name(layer, name) + ".weight", count.value_or(width_)), epsilon_};
}

Range Binder::slice(int32_t layer, int64_t count, int64_t columns,
                    std::initializer_list<std::string_view> outputs) const {
    if (!weights_.partition().by_tensor || layer >= layers_) return {0, count};
    int64_t block = 32;
    for (const std::string_view name : outputs)
        block = std::max<int64_t>(
            block, type_info(weights_.file().tensor(tensor_name(layer, name) + ".weight").type).block_values);
    // Products run best on multiples of 256 columns.
    if (count * columns >= 4096 && count * columns % 256 == 0) block = 256;
    const int64_t together = block / std::gcd(block, columns);
    const int64_t unit = count % together == 0 ? together : count;
    return weights_.partition().of(count / unit, layer) * unit;
}

bool Binder::mixer_on_host(int32_t layer) const {
    return layer < std::min(layers_, weights_.placement().mixer_layers);
}

bool Binder::feed_forward_on_host(int32_t layer) const {
    return layer < std::min(layers_, weights_.placement().feed_forward_layers);
}

void Binder::require_all_bound(int32_t layer) const {
    // A slice leaves out the tensors of which it has no part. The whole model is always bound too, for its plan.
    if (weights_.partition().by_tensor) return;
    if (const TensorInfo* left = weights_.find_unbound(tensor_name(layer, "")))
        fail("{} has the tensor {}, which Quern does not support", weights_.file().path(), printable(left->name));
}

}  // namespace quern
