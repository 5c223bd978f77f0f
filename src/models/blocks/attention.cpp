#include "models/blocks/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "models/rope_scaling.h"

namespace quern::block {
namespace {

constexpr std::array head_sizes{64, 96, 128, 256, 512};

/// Gemma 4's sliding layers have keys of their own for their heads and their RoPE.
std::string layer_key(std::string_view name, const AttentionOptions& options) {
    return fmt::format("{}{}", name, options.has_window_keys && options.window > 0 ? "_swa" : "");
}

int32_t head_size_of(const Binder& binder, int32_t heads, const AttentionOptions& options) {
    const int32_t size = binder.size(layer_key("attention.key_length", options), binder.width() / heads);
    if (std::ranges::count(head_sizes, size) == 0 ||
        binder.size(layer_key("attention.value_length", options), size) != size)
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

op::Rope bind_rope(Binder& binder, int32_t head_size, const AttentionOptions& options) {
    if (!options.has_rope) return {};
    const std::string channels_key = layer_key("rope.dimension_count", options);
    op::Rope rope{.channels = binder.size(channels_key, head_size), .adjacent_pairs = options.adjacent_rope_pairs};
    if (rope.channels % 2 != 0 || rope.channels > head_size)
        fail("{} is {} for heads of {}", binder.key(channels_key), rope.channels, head_size);
    const std::string base_key = binder.key(layer_key("rope.freq_base", options));
    const double base = binder.metadata().find_number(base_key).value_or(10000);
    if (!(base >= 1) || !std::isfinite(base)) fail("{} is {}", base_key, base);

    Weights& weights = binder.weights();
    // What adapts RoPE to long contexts is not meant for a window with a RoPE of its own.
    const bool adapts = !options.has_window_keys || options.window == 0;
    const RopeScaling scaling = adapts ? RopeScaling::of(weights.file(), options.truncates_yarn) : RopeScaling{};
    rope.magnitude = static_cast<float>(scaling.magnitude);
    const int32_t pairs = rope.channels / 2;
    const Weights::Floats divisors =
        adapts && weights.has("rope_freqs.weight") ? weights.later("rope_freqs.weight", pairs) : nullptr;
    rope.frequencies = weights.constant(pairs, [=] {
        std::vector<float> values = divisors ? divisors() : std::vector<float>(pairs, 1);
        for (int32_t j = 0; j < pairs; ++j)
            values[j] =
                static_cast<float>(std::pow(base, -1.0 * j / pairs) * scaling.speed(j, pairs, base) / values[j]);
        return values;
    });

    const auto sections = binder.metadata().integers(binder.key("rope.dimension_sections"));
    for (size_t i = 0; i < std::min<size_t>(sections.size(), 3); ++i)
        rope.sections[i] = static_cast<int32_t>(std::clamp<int64_t>(sections[i], 0, head_size));
    return rope;
}

}  // namespace

int32_t sliding_window_of(const Binder& binder, int32_t layer, int32_t usual_period) {
    const auto pattern = binder.metadata().integers(binder.key("attention.sliding_window_pattern"));
    const int64_t period = pattern.size() == 1 && pattern[0] > 1 ? pattern[0] : pattern.empty() ? usual_period : 0;
    const bool slides = period > 0 ? (layer + 1) % period != 0 : layer < std::ssize(pattern) && pattern[layer] != 0;
    const bool has_window = binder.metadata().find_integer(binder.key("attention.sliding_window")).value_or(0) > 0;
    return slides && has_window ? binder.size("attention.sliding_window") : 0;
}

Attention::Attention(Binder& binder, int32_t layer, const AttentionOptions& options) {
    const int32_t heads = binder.size("attention.head_count");
    const int32_t head_size = head_size_of(binder, heads, options);
    const int32_t cache_layer = options.cache_layer.value_or(layer);
    const int32_t kv_heads = kv_heads_of(binder, cache_layer, heads);
    if (heads % kv_heads != 0) fail("{} query heads cannot share {} KV heads evenly", heads, kv_heads);
    const int32_t group = heads / kv_heads;
    const int64_t group_width = int64_t{group} * head_size;
    const Range held = binder.slice(cache_layer, kv_heads, group_width, {"attn_output"});
    first_kv_head_ = held.first;
    const bool lacks_values =
        options.keys_may_be_values && !binder.has(layer, "attn_v.weight") && binder.has(layer, "attn_k.weight");
    attention_ = {.heads = static_cast<int32_t>(held.count * group),
                  .gated = options.gated || options.gate_matrix,
                  .rope = bind_rope(binder, head_size, options),
                  .cache = {.heads = static_cast<int32_t>(held.count), .head_size = head_size},
                  .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(head_size))),
                  .window = options.window,
                  .sees_whole_span = !options.causal,
                  .kv_source = options.cache_layer ? op::KvSource::cache
                               : lacks_values      ? op::KvSource::keys
                                                   : op::KvSource::keys_and_values,
                  .value_epsilon = options.value_norm ? binder.epsilon() : 0,
                  .gates_last = options.gate_matrix};
    if (held.count == 0) return;
    if (options.sparse) indexer_.emplace(binder, layer, attention_);

    const auto by_kv_head = [&](std::string_view name, int64_t rows_each) {
        return Projection{name, rows_each * kv_heads, {held * rows_each}};
    };
    std::vector parts{by_kv_head("attn_q", options.gated ? 2 * group_width : group_width),
                      by_kv_head("attn_k", head_size), by_kv_head("attn_v", head_size)};
    // A joined tensor has the rows of keys and values even where they go unused.
    const size_t used = 1 + inputs_per_kv_head(attention_.kv_source);
    if (!binder.has(layer, "attn_qkv.weight")) parts.resize(used);
    const bool on_host = binder.mixer_on_host(layer);
    projections_ = binder.projections(layer, "attn_qkv", parts, on_host);
    projections_.resize(used);
    if (options.gate_matrix) {
        projections_.push_back(binder.matrix(layer, "attn_gate", binder.width(), group_width * kv_heads,
                                             {.rows = {held * group_width}, .on_host = on_host}));
    } else {
        attention_.bias = binder.biases(layer, "attn_qkv", parts);
    }
    output_ = {binder.matrix(layer, "attn_output", group_width * kv_heads, binder.width(),
                             {.columns = {held * group_width}, .on_host = on_host})};
    // Of the slices, whose outputs are summed, only the first adds it.
    if (options.output_bias && held.first == 0)
        output_ = binder.with_bias(output_.matrix, layer, "attn_output", binder.width());
    if (options.sinks) attention_.sinks = binder.floats(layer, "attn_sinks.weight", heads, {held * group});
    if (options.head_norms) attention_.query_norm = binder.norm(layer, "attn_q_norm", head_size);
    if (options.head_norms && attention_.stores()) attention_.key_norm = binder.norm(layer, "attn_k_norm", head_size);
    if (attention_.stores()) return;
    for (const char* name : {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"})
        binder.weights().ignore(Binder::tensor_name(layer, name));
}

LayerNeeds::Cache Attention::needed_cache() const {
    return {attention_.cache, first_kv_head_, CacheGroup::of_attention(attention_.window), indexer_.has_value(),
            attention_.heads};
}

KvCache Attention::cache_in(Builder& builder) const {
    return attention_.stores() ? builder.kv_cache(needed_cache()) : builder.earlier_kv_cache(needed_cache());
}

BlockOutput Attention::operator()(Builder& builder, Activations input) const {
    if (builder.only_stores()) {
        store(builder, input);
        return {};
    }
    op::Attention attention = attention_;
    attention.cache = cache_in(builder);
    if (projections_.empty()) return {};
    if (indexer_) attention.selection = (*indexer_)(builder, input, attention.cache);
    if (needed_cache().is_read_whole()) attention.f16_copy.pages = builder.kv_copy();
    attention.input = builder.project(input, projections_);
    attention.output = builder.mixed(output_.matrix.columns);
    builder.emit(attention);
    return op::ProjectAdd{attention.output, output_};
}

void Attention::store(Builder& builder, Activations input) const {
    op::Attention attention = attention_;
    attention.cache = cache_in(builder);
    if (projections_.empty() || !attention.stores()) return;
    if (indexer_) (*indexer_)(builder, input, attention.cache);
    attention.heads = 0;
    if (attention.bias) attention.bias = attention.bias + projections_[0].rows * sizeof(float);
    const auto keys = projections_.begin() + 1;
    attention.input = builder.project(input, {keys, keys + inputs_per_kv_head(attention.kv_source)});
    builder.emit(attention);
}

}  // namespace quern::block
