#include "models/vision.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"

namespace quern {
namespace {

/// For each padded index: the stored one, or one of these.
using Order = std::vector<int32_t>;
constexpr int32_t zero = -1;
constexpr int32_t mean = -2;

Order padded(int32_t count, int32_t size, int32_t padding = zero) {
    Order order(size, padding);
    std::iota(order.begin(), order.begin() + count, 0);
    return order;
}

int32_t stored_size(const Order& order) {
    return std::ranges::max(order) + 1;
}

Weights::Floats arranged(const Weights::Floats& read, const Order& columns, const Order& rows) {
    return [=] {
        const std::vector<float> stored = read();
        const int64_t width = stored_size(columns);
        const int64_t height = stored_size(rows);
        const auto average = [&](int64_t first, int64_t stride, int64_t count) {
            double sum = 0;
            for (int64_t i = 0; i < count; ++i) sum += stored[first + i * stride];
            return static_cast<float>(sum / static_cast<double>(count));
        };
        std::vector<float> values;
        values.reserve(rows.size() * columns.size());
        for (const int32_t row : rows) {
            for (const int32_t column : columns) {
                values.push_back(row == zero || column == zero ? 0
                                 : row == mean                 ? average(column, width, height)
                                 : column == mean              ? average(row * width, 1, width)
                                                               : stored[row * width + column]);
            }
        }
        return values;
    };
}

int32_t size_of(const ModelFile& file, const char* name) {
    const int64_t value = file.metadata().integer(fmt::format("clip.vision.{}", name));
    if (value < 1 || value > 65536) fail("clip.vision.{} is {} in {}", name, value, file.path());
    return static_cast<int32_t>(value);
}

Weights::Floats both_frames(Weights& weights, int32_t width) {
    const int64_t count = int64_t{width} * patch_values;
    const bool together = weights.has("v.patch_embd.frames");
    const auto first =
        together ? weights.later("v.patch_embd.frames", 2 * count) : weights.later("v.patch_embd.weight", count);
    const auto second = together ? nullptr : weights.later("v.patch_embd.weight.1", count);
    return [=] {
        constexpr int64_t plane = patch_values / 3;
        const std::vector<float> stored = first();
        std::vector<float> sums = together ? std::vector<float>(count) : second();
        for (int64_t i = 0; i < count; ++i) {
            const int64_t at = i + i / plane * plane;
            sums[i] += together ? stored[at] + stored[at + plane] : stored[i];
        }
        return sums;
    };
}

}  // namespace

class VisionEncoder::Binding {
public:
    explicit Binding(Weights& weights) : weights_(weights) {}

    Linear linear(const std::string& name, const Order& columns, const Order& rows) const {
        const auto read = weights_.later(name + ".weight", int64_t{stored_size(columns)} * stored_size(rows));
        const TensorType type =
            weights_.file().tensor(name + ".weight").type == TensorType::bf16 ? TensorType::bf16 : TensorType::f16;
        return {weights_.computed(type, static_cast<int32_t>(columns.size()), static_cast<int32_t>(rows.size()),
                                  arranged(read, columns, rows)),
                weights_.constant(std::ssize(rows),
                                  arranged(weights_.later(name + ".bias", stored_size(rows)), rows, {0}))};
    }

    op::LayerNorm norm(const std::string& name, const Order& channels) const {
        const float share = static_cast<float>(stored_size(channels)) / static_cast<float>(channels.size());
        const auto read = [&](const char* suffix) {
            return arranged(weights_.later(name + suffix, stored_size(channels)), channels, {0});
        };
        const auto scaled = [share, weight = read(".weight")] {
            std::vector<float> values = weight();
            for (float& value : values) value *= std::sqrt(share);
            return values;
        };
        const auto epsilon =
            static_cast<float>(weights_.file().metadata().number("clip.vision.attention.layer_norm_epsilon"));
        return {.norm = {weights_.constant(std::ssize(channels), scaled), epsilon * share},
                .bias = weights_.constant(std::ssize(channels), read(".bias"))};
    }

private:
    Weights& weights_;
};

VisionEncoder::VisionEncoder(Weights& weights, int32_t model_width) {
    const ModelFile& file = weights.file();
    const int32_t width = size_of(file, "embedding_length");
    const int32_t heads = size_of(file, "attention.head_count");
    const int32_t head = width / heads;
    if (size_of(file, "projection_dim") != model_width)
        fail("{} is for a model of width {}, but this one has {}", file.path(), size_of(file, "projection_dim"),
             model_width);
    if (size_of(file, "patch_size") != patch_side || size_of(file, "spatial_merge_size") != 2 ||
        head * heads != width || head % 4 != 0 || head > 128 ||
        std::ranges::any_of(file.tensors(), [](const TensorInfo& tensor) {
            return tensor.name.find("deepstack") != std::string::npos;
        })) {
        fail("{} does not have the shape of Qwen3.5's vision encoder", file.path());
    }
    // A back end's own attention, which is far faster than the shared one, takes no heads of 96.
    const int32_t padded_head = std::max(64, round_up(head, weights.device().info().has_own_kernels ? 64 : 32));

    // The first half of a head's pairs turn by the row, and the rest by the column. Rope interleaves its components, so
    // the pairs are reordered to match, alike in queries and keys.
    const int32_t quarter = head / 4;
    op::Rope rope{.channels = head, .sections = {0, (quarter + 1) / 2, quarter / 2}};
    Order pairs;
    std::vector<float> frequencies;
    int32_t taken[2] = {};
    for (int32_t j = 0; j < 2 * quarter; ++j) {
        const int32_t side = j < 3 * rope.sections[j % 3] ? 1 : 0;
        frequencies.push_back(static_cast<float>(std::pow(10000.0, -1.0 * taken[side] / quarter)));
        pairs.push_back(side * quarter + taken[side]++);
    }
    rope.frequencies = weights.constant(std::ssize(frequencies), [=] { return frequencies; });
    attention_ = {.heads = heads,
                  .rope = rope,
                  .cache = {.heads = heads, .head_size = padded_head},
                  .scale = 1 / std::sqrt(static_cast<float>(head)),
                  .sees_whole_span = true};

    Order joined;
    for (int32_t h = 0; h < 3 * heads; ++h) {
        for (int32_t c = 0; c < padded_head; ++c)
            joined.push_back(c >= head ? zero
                                       : h * head +
                                             (h < 2 * heads ? pairs[c % (head / 2)] + c / (head / 2) * (head / 2) : c));
    }
    Order mixed;
    for (int32_t i = 0; i < heads * padded_head; ++i)
        mixed.push_back(i % padded_head < head ? i / padded_head * head + i % padded_head : zero);
    const Order plain = padded(width, round_up(width, 32));
    const Order residual = padded(width, round_up(width, 32), mean);
    const Order inner =
        padded(size_of(file, "feed_forward_length"), round_up(size_of(file, "feed_forward_length"), 64));
    Order cell;
    for (int32_t patch = 0; patch < cell_patches; ++patch) {
        for (const int32_t channel : plain) cell.push_back(channel == zero ? zero : patch * width + channel);
    }

    const Binding bind(weights);
    patch_embedding_ =
        weights.computed(TensorType::f16, patch_values, round_up(width, 32),
                         arranged(both_frames(weights, width), padded(patch_values, patch_values), residual));
    for (int32_t index = 0; index < size_of(file, "block_count"); ++index) {
        const std::string block = fmt::format("v.blk.{}.", index);
        blocks_.push_back({bind.norm(block + "ln1", plain), bind.linear(block + "attn_qkv", plain, joined),
                           bind.linear(block + "attn_out", mixed, residual), bind.norm(block + "ln2", plain),
                           bind.linear(block + "ffn_up", plain, inner),
                           bind.linear(block + "ffn_down", inner, residual)});
    }
    final_norm_ = bind.norm("v.post_ln", plain);
    merger_up_ = bind.linear("mm.0", cell, cell);
    merger_down_ = bind.linear("mm.2", cell, padded(model_width, model_width));

    const auto side =
        static_cast<int32_t>(std::lround(std::sqrt(file.tensor("v.position_embd.weight").values() / width)));
    const auto shifted = [table = weights.later("v.position_embd.weight", int64_t{side} * side * width),
                          bias = weights.later("v.patch_embd.bias", width)] {
        std::vector<float> values = table();
        const std::vector<float> shift = bias();
        for (size_t i = 0; i < values.size(); ++i) values[i] += shift[i % shift.size()];
        return values;
    };
    position_table = arranged(shifted, residual, padded(side * side, side * side));
}

int32_t VisionEncoder::widest() const {
    return std::max({patch_values, blocks_[0].joined.matrix.rows, blocks_[0].up.matrix.rows});
}

uint64_t VisionEncoder::passing_bytes(int32_t patches) const {
    return std::max<uint64_t>(
        attention_.cache.page_bytes() * ceil_div(patches, page_tokens),
        sizeof(float) * patches * std::max(patch_values, merger_down_.matrix.rows / cell_patches));
}

Pass VisionEncoder::patch_pass(const VisionMemory& memory) const {
    const Activations pixels{memory.mixed, patch_values};
    const Activations normed{memory.normed, width()};
    Pass pass{op::Pack{memory.passing, ActivationRole::input, pixels},
              op::ProjectAdd{pixels, {patch_embedding_}, {memory.residual}}};
    // A product's bias is added by the norm that follows it.
    Address bias;
    const auto add_norm = [&](op::LayerNorm norm) {
        norm.residual = memory.residual;
        norm.shift = bias;
        norm.output = normed;
        pass.emplace_back(norm);
    };
    const auto add_output = [&](const Linear& output) {
        pass.emplace_back(op::ProjectAdd{{memory.mixed, output.matrix.columns}, {output.matrix}, {memory.residual}});
        bias = output.bias;
    };
    for (const Block& block : blocks_) {
        op::Attention attention = attention_;
        attention.input = {memory.projected, block.joined.matrix.rows};
        attention.bias = block.joined.bias;
        attention.cache.pages = memory.passing;
        attention.output = {memory.mixed, block.attention_output.matrix.columns};
        add_norm(block.attention_norm);
        pass.insert(pass.end(), {op::Project{normed, {block.joined.matrix}, 1, attention.input}, attention});
        add_output(block.attention_output);
        add_norm(block.ffn_norm);
        const Activations inner{memory.projected, block.up.matrix.rows};
        pass.insert(pass.end(),
                    {op::Project{normed, {block.up.matrix}, 1, inner},
                     op::Activate{inner, block.up.bias, op::Activation::gelu, {memory.mixed, inner.width}}});
        add_output(block.down);
    }
    add_norm(final_norm_);
    pass.emplace_back(op::Unpack{normed, ActivationRole::input, memory.residual});
    return pass;
}

Pass VisionEncoder::cell_pass(const VisionMemory& memory) const {
    const int32_t cell = merger_up_.matrix.rows;
    const int32_t output = merger_down_.matrix.rows;
    return {op::Pack{memory.residual, ActivationRole::input, {memory.normed, cell}},
            op::Project{{memory.normed, cell}, {merger_up_.matrix}, 1, {memory.projected, cell}},
            op::Activate{{memory.projected, cell}, merger_up_.bias, op::Activation::exact_gelu, {memory.mixed, cell}},
            op::Clear{memory.passing, output},
            op::ProjectAdd{{memory.mixed, cell}, {merger_down_.matrix}, {memory.passing}},
            op::LayerNorm{.residual = memory.passing, .shift = merger_down_.bias, .output = {{}, output}}};
}

}  // namespace quern
