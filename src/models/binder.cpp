#include "models/binder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "formats/printable.h"

namespace quern {
namespace {

constexpr int64_t largest_size = 1 << 24;
constexpr std::array head_sizes{64, 96, 128, 256, 512};
constexpr std::array<std::string_view, 5> architectures{"qwen35", "qwen35moe", "qwen3", "qwen2", "llama"};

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
      heads_(size("attention.head_count")),
      head_size_(size("attention.key_length", width_ / heads_)),
      epsilon_(static_cast<float>(metadata().number(key("attention.layer_norm_rms_epsilon")))) {
    const int64_t mtp_layers = metadata().find_integer(key("nextn_predict_layers")).value_or(0);
    if (mtp_layers < 0 || mtp_layers >= layers_) {
        fail("{} is {} in a model of {} blocks", key("nextn_predict_layers"), mtp_layers, layers_);
    }
    layers_ -= static_cast<int32_t>(mtp_layers);
    if (std::find(head_sizes.begin(), head_sizes.end(), head_size_) == head_sizes.end() ||
        size("attention.value_length", head_size_) != head_size_) {
        fail("attention heads must have 64, 96, 128, 256 or 512 values for keys and values alike, not {}", head_size_);
    }
    if (!(epsilon_ > 0 && epsilon_ < 1)) fail("{} is {}", key("attention.layer_norm_rms_epsilon"), epsilon_);
    if (metadata().find_integer(key("expert_count")).value_or(0) > 0 && weights.file().architecture() != "qwen35moe") {
        fail("of the models with experts, only qwen35moe is supported");
    }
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

std::string Binder::tensor_name(int32_t layer, std::string_view name) {
    return fmt::format("blk.{}.{}", layer, name);
}

Matrix Binder::matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, const Part& part) {
    return weights_.matrix(tensor_name(layer, name) + ".weight", columns, rows, part);
}

Matrix Binder::mixer_matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows, Part part) {
    part.on_host = mixer_on_host(layer);
    return matrix(layer, name, columns, rows, part);
}

bool Binder::mixer_on_host(int32_t layer) const {
    return layer < std::min(layers_, weights_.placement().mixer_layers);
}

std::vector<Matrix> Binder::projections(int32_t layer, std::string_view joined, const std::vector<Projection>& parts,
                                        bool on_host, int64_t experts) {
    const std::string joined_name = tensor_name(layer, joined) + ".weight";
    std::vector<Matrix> matrices;
    int64_t first_row = 0;
    for (const Projection& part : parts) {
        matrices.push_back(weights_.has(joined_name)
                               ? weights_.matrix(joined_name, width_, rows_of(parts),
                                                 {shifted(part.held, first_row), {}, on_host}, experts)
                               : weights_.matrix(tensor_name(layer, part.name) + ".weight", width_, part.rows,
                                                 {part.held, {}, on_host}, experts));
        first_row += part.rows;
    }
    return matrices;
}

void Binder::require_all_bound(int32_t layer) const {
    // A slice leaves out the tensors of which it has no part. The whole model is always bound too, for its plan.
    if (weights_.share().by_tensor) return;
    if (const TensorInfo* left = weights_.find_unbound(tensor_name(layer, "")))
        fail("{} has the tensor {}, which Quern does not support", weights_.file().path(), printable(left->name));
}

Range Binder::slice(int32_t layer, int64_t count, int64_t columns,
                    std::initializer_list<std::string_view> outputs) const {
    if (!weights_.share().by_tensor || layer >= layers_) return {0, count};
    int64_t block = 32;
    for (const std::string_view name : outputs)
        block = std::max<int64_t>(
            block, type_info(weights_.file().tensor(tensor_name(layer, name) + ".weight").type).block_values);
    // Products run best on multiples of 256 columns.
    if (count * columns >= 4096 && count * columns % 256 == 0) block = 256;
    const int64_t together = block / std::gcd(block, columns);
    const int64_t unit = count % together == 0 ? together : count;
    return weights_.share().of(count / unit, layer) * unit;
}

op::NormWeights Binder::norm(int32_t layer, std::string_view name, int32_t count) {
    return {weights_.floats(tensor_name(layer, name) + ".weight", count), epsilon_};
}

Model Binder::frame() {
    if (!metadata().find_flag(key("attention.causal")).value_or(true))
        fail("{} is false, but Quern runs only causal models", key("attention.causal"));
    for (const char* name : {"output.bias", "rope_factors_long.weight", "rope_factors_short.weight"}) {
        if (weights_.has(name))
            fail("{} has the tensor {}, which Quern does not support", weights_.file().path(), name);
    }
    const int64_t vocabulary = weights_.file().tensor("token_embd.weight").rows();
    const Share& share = weights_.share();
    const bool tied = !weights_.has("output.weight");
    Model model{
        share, static_cast<int32_t>(own_layers().first), {.rows = static_cast<int32_t>(vocabulary), .columns = width_}};
    if (share.embeds() || (share.is_main() && (tied || share.lends_embedding)))
        model.embedding = weights_.matrix("token_embd.weight", width_, vocabulary);
    model.final_norm = norm("output_norm.weight");
    if (share.by_tensor && !tied && !share.lends_head) {
        Range own = share.of(ceil_div(vocabulary, 64)) * 64;
        own.count = std::max<int64_t>(0, std::min(own.end(), vocabulary) - own.first);
        model.head_slice = own;
        if (own.count > 0) model.head = weights_.matrix("output.weight", width_, vocabulary, {{own}});
    } else if (share.is_main()) {
        model.head = tied ? model.embedding : weights_.matrix("output.weight", width_, vocabulary);
    }
    model.trained_context = size("context_length");
    return model;
}

op::Rope Binder::rope(bool adjacent_pairs) {
    op::Rope rope{.channels = size("rope.dimension_count", head_size_), .adjacent_pairs = adjacent_pairs};
    if (rope.channels % 2 != 0 || rope.channels > head_size_) {
        fail("{} is {} for heads of {}", key("rope.dimension_count"), rope.channels, head_size_);
    }
    const auto scaling = metadata().find_text(key("rope.scaling.type")).value_or("linear");
    const double older_factor = metadata().find_number(key("rope.scale_linear")).value_or(1);
    const double factor =
        scaling == "none" ? 1 : metadata().find_number(key("rope.scaling.factor")).value_or(older_factor);
    if (metadata().find_number(key("rope.scaling.attn_factor")).value_or(1) != 1)
        fail("the key {} is not supported", key("rope.scaling.attn_factor"));
    if (scaling != "linear" && factor != 1) fail("RoPE scaling of type {} is not supported", printable(scaling));
    const double base = metadata().find_number(key("rope.freq_base")).value_or(10000);
    if (!(base >= 1) || !std::isfinite(base)) fail("{} is {}", key("rope.freq_base"), base);

    const int32_t pairs = rope.channels / 2;
    const Weights::Floats divisors =
        weights_.has("rope_freqs.weight") ? weights_.later("rope_freqs.weight", pairs) : nullptr;
    rope.frequencies = weights_.constant(pairs, [=] {
        std::vector<float> values = divisors ? divisors() : std::vector<float>(pairs, 1);
        for (int32_t j = 0; j < pairs; ++j) {
            values[j] = static_cast<float>(std::pow(base, -1.0 * j / pairs) / (values[j] * (factor > 0 ? factor : 1)));
        }
        return values;
    });

    const auto sections = metadata().integers(key("rope.dimension_sections"));
    for (size_t i = 0; i < std::min<size_t>(sections.size(), 3); ++i) {
        rope.sections[i] = static_cast<int32_t>(std::clamp<int64_t>(sections[i], 0, head_size_));
    }
    return rope;
}

Address Binder::attention_bias(int32_t index, const std::vector<Projection>& parts) {
    const std::string joined = tensor_name(index, "attn_qkv.bias");
    std::vector<Weights::Floats> biases;
    bool found = weights_.has(joined);
    int64_t first_row = 0;
    int64_t held_rows = 0;
    for (const Projection& part : parts) {
        const std::string name = tensor_name(index, part.name) + ".bias";
        if (weights_.has(joined)) {
            biases.push_back(weights_.later(joined, rows_of(parts), shifted(part.held, first_row)));
        } else if (weights_.has(name)) {
            biases.push_back(weights_.later(name, part.rows, part.held));
            found = true;
        } else {
            biases.emplace_back([rows = part.held[0].count] { return std::vector<float>(rows); });
        }
        first_row += part.rows;
        held_rows += part.held[0].count;
    }
    if (!found) return {};
    return weights_.constant(held_rows, [biases] {
        std::vector<float> values;
        for (const auto& bias : biases) std::ranges::copy(bias(), std::back_inserter(values));
        return values;
    });
}

int32_t Binder::kv_heads_of(int32_t index) const {
    // Ollama lists the KV heads by layer, with zeros where there is no attention, and may leave out the MTP layer.
    const auto listed = metadata().integers(key("attention.head_count_kv"));
    if (listed.size() <= 1) return size("attention.head_count_kv", heads_);
    const int64_t count = index < std::ssize(listed) ? listed[index] : std::ranges::max(listed);
    if (count < 1 || count > heads_)
        fail("{} is {} for layer {}, outside 1 to {}", key("attention.head_count_kv"), count, index, heads_);
    return static_cast<int32_t>(count);
}

void Binder::bind_attention(Layer& layer, int32_t index, const op::Rope& rope, bool gated) {
    const int32_t kv_heads = kv_heads_of(index);
    if (heads_ % kv_heads != 0) fail("{} query heads cannot share {} KV heads evenly", heads_, kv_heads);
    const int32_t group = heads_ / kv_heads;
    const int64_t queries = int64_t{group} * head_size_;
    const Range own = slice(index, kv_heads, queries, {"attn_output"});
    layer.heads = {own};
    layer.mixer_norm = norm(index, "attn_norm", width_);
    op::Attention attention{.heads = static_cast<int32_t>(own.count * group), .gated = gated, .rope = rope};
    if (own.count > 0) {
        const auto by_kv_head = [&](std::string_view name, int64_t each) {
            return Projection{name, each * kv_heads, {own * each}};
        };
        const std::vector parts{by_kv_head("attn_q", gated ? 2 * queries : queries), by_kv_head("attn_k", head_size_),
                                by_kv_head("attn_v", head_size_)};
        layer.projections = projections(index, "attn_qkv", parts, mixer_on_host(index));
        layer.mixer_output = mixer_matrix(index, "attn_output", queries * kv_heads, width_, {{}, {own * queries}});
        attention.bias = attention_bias(index, parts);
    }
    if (const auto architecture = weights_.file().architecture();
        architecture.starts_with("qwen3") || architecture.starts_with("dflash")) {
        attention.query_norm = norm(index, "attn_q_norm", head_size_);
        attention.key_norm = norm(index, "attn_k_norm", head_size_);
    }
    attention.cache = {.heads = static_cast<int32_t>(own.count), .head_size = head_size_};
    attention.scale = 1 / std::sqrt(static_cast<float>(head_size_));
    layer.mixer = attention;
}

void Binder::bind_ffn(Layer& layer, int32_t index, std::string_view norm_name) {
    layer.ffn_norm = norm(index, norm_name, width_);
    const bool on_host = index < std::min(layers_, weights_.placement().feed_forward_layers);
    if (weights_.file().architecture() == "qwen35moe") {
        bind_experts(layer, index, on_host);
    } else {
        const int32_t inner = size("feed_forward_length");
        const Range own = slice(index, inner, 1, {"ffn_down"});
        if (own.count > 0) layer.ffn = feed_forward(index, "", inner, own, on_host);
    }
    require_all_bound(index);
}

op::FeedForward Binder::feed_forward(int32_t index, std::string_view suffix, int32_t inner, Range own, bool on_host) {
    const auto named = [&](std::string_view name) { return fmt::format("ffn_{}{}", name, suffix); };
    return {{matrix(index, named("gate"), width_, inner, {{own}, {}, on_host})},
            {matrix(index, named("up"), width_, inner, {{own}, {}, on_host})},
            {matrix(index, named("down"), inner, width_, {{}, {own}, on_host})}};
}

void Binder::bind_experts(Layer& layer, int32_t index, bool on_host) {
    const int32_t count = size("expert_count");
    const int32_t used = size("expert_used_count");
    // The key is optional.
    const int64_t stored_inner = weights_.file().tensor(tensor_name(index, "ffn_down_exps.weight")).columns();
    const int32_t inner = size("expert_feed_forward_length", static_cast<int32_t>(stored_inner));
    if (count > op::max_experts || used > std::min(count, op::max_used_experts)) {
        fail("the model uses {} of {} experts, and the limit is {} of {}", used, count, op::max_used_experts,
             op::max_experts);
    }
    if (size("expert_shared_feed_forward_length", inner) != inner)
        fail("the shared expert must be as large as the others");
    const Range own = slice(index, inner, 1, {"ffn_down_exps", "ffn_down_shexp"});
    if (own.count == 0) return;
    layer.ffn = feed_forward(index, "_shexp", inner, own, false);
    const std::vector<Matrix> halves = projections(
        index, "ffn_gate_up_exps", {{"ffn_gate_exps", inner, {own}}, {"ffn_up_exps", inner, {own}}}, on_host, count);
    layer.mixture = Mixture{
        {.router = {.linear = {matrix(index, "ffn_gate_inp", width_, count)},
                    .used = used,
                    .shared_gate = matrix(index, "ffn_gate_inp_shexp", width_, 1)}},
        {{halves[0]},
         {halves[1]},
         {weights_.matrix(tensor_name(index, "ffn_down_exps.weight"), inner, width_, {{}, {own}, on_host}, count)}}};
}

void require_known_architecture(const ModelFile& file) {
    const std::string_view architecture = file.architecture();
    if (architecture.starts_with("dflash"))
        fail("{} is a drafter, not a whole model: give it with -md, and the model with -m", file.path());
    if (std::ranges::find(architectures, architecture) == architectures.end()) {
        fail("{} has the architecture {}, but Quern runs qwen35, qwen35moe, qwen3, qwen2 and llama", file.path(),
             printable(architecture));
    }
}

Model bind_model(Weights& weights) {
    require_known_architecture(weights.file());
    Binder binder(weights);
    if (!weights.has("blk.0.attn_norm.weight") &&
        weights.has(Binder::tensor_name(binder.layers(), "nextn.eh_proj.weight")))
        fail("{} is a drafter, not a whole model: give it with -md, and the model with -m", weights.file().path());
    return weights.file().architecture().starts_with("qwen35") ? bind_qwen35(binder) : bind_dense(binder);
}

}  // namespace quern
