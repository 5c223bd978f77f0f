#include "models/blocks/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "formats/printable.h"

namespace quern::block {
namespace {

constexpr std::array head_sizes{64, 96, 128, 256, 512};

int32_t head_size_of(const Binder& binder, int32_t heads) {
    const int32_t size = binder.size("attention.key_length", binder.width() / heads);
    if (std::ranges::count(head_sizes, size) == 0 || binder.size("attention.value_length", size) != size)
        fail("attention heads must have 64, 96, 128, 256 or 512 values for keys and values alike, not {}", size);
    return size;
}

int32_t kv_heads_of(const Binder& binder, int32_t layer, int32_t heads) {
    // Ollama lists the KV heads by layer, with zeros where there is no attention, and may leave out the MTP layer.
    const std::string key = binder.key("attention.head_count_kv");
    const auto listed = binder.metadata().integers(key);
    if (listed.size() <= 1) return binder.size("attention.head_count_kv", heads);
    const int64_t count = layer < std::ssize(listed) ? listed[layer] : std::ranges::max(listed);
    if (count < 1 || count > heads) fail("{} is {} for layer {}, outside 1 to {}", key, count, layer, heads);
    return static_cast<int32_t>(count);
}

/// What every RoPE frequency is divided by.
double linear_rope_scaling(const Binder& binder) {
    const Metadata& metadata = binder.metadata();
    if (metadata.find_number(binder.key("rope.scaling.attn_factor")).value_or(1) != 1)
        fail("the key {} is not supported", binder.key("rope.scaling.attn_factor"));
    const auto type = metadata.find_text(binder.key("rope.scaling.type")).value_or("linear");
    if (type == "none") return 1;
    const double older_factor = metadata.find_number(binder.key("rope.scale_linear")).value_or(1);
    const double factor = metadata.find_number(binder.key("rope.scaling.factor")).value_or(older_factor);
    if (type != "linear" && factor != 1) fail("RoPE scaling of type {} is not supported", printable(type));
    return factor > 0 ? factor : 1;
}

op::Rope bind_rope(Binder& binder, int32_t head_size, bool adjacent_pairs) {
    op::Rope rope{.channels = binder.size("rope.dimension_count", head_size), .adjacent_pairs = adjacent_pairs};
    if (rope.channels % 2 != 0 || rope.channels > head_size)
        fail("{} is {} for heads of {}", binder.key("rope.dimension_count"), rope.channels, head_size);
    const double factor = linear_rope_scaling(binder);
    const double base = binder.metadata().find_number(binder.key("rope.freq_base")).value_or(10000);
    if (!(base >= 1) || !std::isfinite(base)) fail("{} is {}", binder.key("rope.freq_base"), base);

    Weights& weights = binder.weights();
    const int32_t pairs = rope.channels / 2;
    const Weights::Floats divisors =
        weights.has("rope_freqs.weight") ? weights.later("rope_freqs.weight", pairs) : nullptr;
    rope.frequencies = weights.constant(pairs, [=] {
        std::vector<float> values = divisors ? divisors() : std::vector<float>(pairs, 1);
        for (int32_t j = 0; j < pairs; ++j)
            values[j] = static_cast<float>(std::pow(base, -1.0 * j / pairs) / (values[j] * factor));
        return values;
    });

    const auto sections = binder.metadata().integers(binder.key("rope.dimension_sections"));
    for (size_t i = 0; i < std::min<size_t>(sections.size(), 3); ++i)
        rope.sections[i] = static_cast<int32_t>(std::clamp<int64_t>(sections[i], 0, head_size));
    return rope;
}

}  // namespace

int32_t sliding_window_of(const Binder& binder, int32_t layer) {
    const Metadata& metadata = binder.metadata();
    const auto slides = metadata.integers(binder.key("attention.sliding_window_pattern"));
    if (layer >= std::ssize(slides) || slides[layer] == 0) return 0;
    const bool has_window = metadata.find_integer(binder.key("attention.sliding_window")).value_or(0) > 0;
    return has_window ? binder.size("attention.sliding_window") : 0;
}

Attention::Attention(Binder& binder, int32_t layer, const AttentionOptions& options) {
    const int32_t heads = binder.size("attention.head_count");
    const int32_t head_size = head_size_of(binder, heads);
    const int32_t kv_heads = kv_heads_of(binder, layer, heads);
    if (heads % kv_heads != 0) fail("{} query heads cannot share {} KV heads evenly", heads, kv_heads);
    const int32_t group = heads / kv_heads;
    const int64_t group_width = int64_t{group} * head_size;
    const Range held = binder.slice(layer, kv_heads, group_width, {"attn_output"});
    first_kv_head_ = held.first;
    attention_ = {.heads = static_cast<int32_t>(held.count * group),
                  .gated = options.gated,
                  .rope = bind_rope(binder, head_size, options.adjacent_rope_pairs),
                  .cache = {.heads = static_cast<int32_t>(held.count), .head_size = head_size},
                  .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(head_size))),
                  .window = options.window,
                  .sees_whole_span = !options.causal};
    if (held.count == 0) return;

    const auto by_kv_head = [&](std::string_view name, int64_t rows_each) {
        return Projection{name, rows_each * kv_heads, {held * rows_each}};
    };
    const std::vector parts{by_kv_head("attn_q", options.gated ? 2 * group_width : group_width),
                            by_kv_head("attn_k", head_size), by_kv_head("attn_v", head_size)};
    const bool on_host = binder.mixer_on_host(layer);
    projections_ = binder.projections(layer, "attn_qkv", parts, on_host);
    output_ = binder.matrix(layer, "attn_output", group_width * kv_heads, binder.width(),
                            {.columns = {held * group_width}, .on_host = on_host});
    attention_.bias = binder.biases(layer, "attn_qkv", parts);
    if (options.head_norms) {
        attention_.query_norm = binder.norm(layer, "attn_q_norm", head_size);
        attention_.key_norm = binder.norm(layer, "attn_k_norm", head_size);
    }
}

BlockOutput Attention::operator()(Builder& builder, Activations input) const {
    if (builder.only_stores()) {
        store(builder, input);
        return {};
    }
    op::Attention attention = attention_;
    attention.cache = builder.kv_cache({attention_.cache, first_kv_head_, CacheGroup::of_attention(attention_.window)});
    if (projections_.empty()) return {};
    attention.input = builder.project(input, projections_);
    attention.output = builder.mixed(output_.columns);
    builder.emit(attention);
    return op::ProjectAdd{attention.output, {output_}};
}

void Attention::store(Builder& builder, Activations input) const {
    op::Attention attention = attention_;
    attention.cache = builder.kv_cache({attention_.cache, first_kv_head_, CacheGroup::of_attention(attention_.window)});
    if (projections_.empty()) return;
    attention.heads = 0;
    if (attention.bias) attention.bias = attention.bias + projections_[0].rows * sizeof(float);
    attention.input = builder.project(input, {projections_[1], projections_[2]});
    builder.emit(attention);
}

}  // namespace quern::block
