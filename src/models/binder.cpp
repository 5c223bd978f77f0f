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
    part.on_host = layer < std::min(layers_, weights_.placement().mixer_layers);
    return matrix(layer, name, columns, rows, part);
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
    const double factor = scaling == "none" ? 1 : metadata().find_number(key("rope.scaling.factor")).value_or(1);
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

Address Binder::attention_bias(const Layer& layer, int32_t index, Range kv_heads, int32_t all_kv_heads) {
    constexpr std::array names{"attn_q.bias", "attn_k.bias", "attn_v.bias"};
    const auto present = [&](const char* name) { return weights_.has(tensor_name(index, name)); };
    if (std::none_of(names.begin(), names.end(), present)) return {};
    std::vector<Weights::Floats> parts;
    for (size_t i = 0; i < names.size(); ++i) {
        const int32_t rows = layer.projections[i].rows;
        const int64_t each = rows / kv_heads.count;
        parts.push_back(present(names[i])
                            ? weights_.later(tensor_name(index, names[i]), each * all_kv_heads, {kv_heads * each})
                            : [rows] { return std::vector<float>(rows); });
    }
    return weights_.constant(layer.projected_width(), [parts] {
        std::vector<float> joined;
        for (const auto& part : parts) std::ranges::copy(part(), std::back_inserter(joined));
        return joined;
    });
}

void Binder::bind_attention(Layer& layer, int32_t index, const op::Rope& rope, bool gated) {
    // Some writers give this for each layer, with zeros for those without attention.
    const auto listed = metadata().integers(key("attention.head_count_kv"));
    const bool own_entry =
        listed.size() > 1 && index < std::ssize(listed) && listed[index] > 0 && listed[index] <= heads_;
    const int32_t kv_heads = own_entry ? static_cast<int32_t>(listed[index]) : size("attention.head_count_kv", heads_);
    if (heads_ % kv_heads != 0) fail("{} query heads cannot share {} KV heads evenly", heads_, kv_heads);
    const int32_t group = heads_ / kv_heads;
    const int64_t queries = int64_t{group} * head_size_;
    const Range own = slice(index, kv_heads, queries, {"attn_output"});
    layer.heads = {own};
    layer.mixer_norm = norm(index, "attn_norm", width_);
    op::Attention attention{.heads = static_cast<int32_t>(own.count * group), .gated = gated, .rope = rope};
    if (own.count > 0) {
        const auto project = [&](std::string_view name, int64_t each) {
            return mixer_matrix(index, name, width_, each * kv_heads, {{own * each}});
        };
        layer.projections = {project("attn_q", gated ? 2 * queries : queries), project("attn_k", head_size_),
                             project("attn_v", head_size_)};
        layer.mixer_output = mixer_matrix(index, "attn_output", queries * kv_heads, width_, {{}, {own * queries}});
        attention.bias = attention_bias(layer, index, own, kv_heads);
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
    for (const char* name : {"attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"}) {
        if (weights_.has(tensor_name(index, name))) fail("the tensor {} is not supported", tensor_name(index, name));
    }
    layer.ffn_norm = norm(index, norm_name, width_);
    const bool on_host = index < std::min(layers_, weights_.placement().feed_forward_layers);
    if (weights_.file().architecture() == "qwen35moe") return bind_experts(layer, index, on_host);
    const int32_t inner = size("feed_forward_length");
    const Range own = slice(index, inner, 1, {"ffn_down"});
    if (own.count > 0) layer.ffn = feed_forward(index, "", inner, own, on_host);
}

op::FeedForward Binder::feed_forward(int32_t index, std::string_view suffix, int32_t inner, Range own, bool on_host) {
    const auto named = [&](std::string_view name) { return fmt::format("ffn_{}{}", name, suffix); };
    return {matrix(index, named("gate"), width_, inner, {{own}, {}, on_host}),
            matrix(index, named("up"), width_, inner, {{own}, {}, on_host}),
            matrix(index, named("down"), inner, width_, {{}, {own}, on_host})};
}

void Binder::bind_experts(Layer& layer, int32_t index, bool on_host) {
    const int32_t count = size("expert_count");
    const int32_t used = size("expert_used_count");
    const int32_t inner = size("expert_feed_forward_length");
    if (count > op::max_experts || used > std::min(count, op::max_used_experts)) {
        fail("the model uses {} of {} experts, and the limit is {} of {}", used, count, op::max_used_experts,
             op::max_experts);
    }
    if (size("expert_shared_feed_forward_length", inner) != inner)
        fail("the shared expert must be as large as the others");
    if (width_ <= 64) fail("a model with experts must be wider than 64");
    const Range own = slice(index, inner, 1, {"ffn_down_exps", "ffn_down_shexp"});
    if (own.count == 0) return;
    layer.ffn = feed_forward(index, "_shexp", inner, own, false);
    const std::string joined = tensor_name(index, "ffn_gate_up_exps.weight");
    const auto half = [&](const char* name, int32_t part) {
        return weights_.has(joined)
                   ? weights_.matrix(joined, width_, 2 * inner, {{{part * inner + own.first, own.count}}, {}, on_host},
                                     count)
                   : weights_.matrix(tensor_name(index, name), width_, inner, {{own}, {}, on_host}, count);
    };
    layer.mixture = Mixture{
        {.router = matrix(index, "ffn_gate_inp", width_, count),
         .shared_gate = matrix(index, "ffn_gate_inp_shexp", width_, 1),
         .used = used},
        {half("ffn_gate_exps.weight", 0), half("ffn_up_exps.weight", 1),
         weights_.matrix(tensor_name(index, "ffn_down_exps.weight"), inner, width_, {{}, {own}, on_host}, count)}};
}

Model bind_model(Weights& weights) {
    const std::string_view architecture = weights.file().architecture();
    const bool dense = architecture == "qwen3" || architecture == "qwen2" || architecture == "llama";
    if (!dense && architecture != "qwen35" && architecture != "qwen35moe") {
        fail("{} has the architecture {}, but Quern runs qwen35, qwen35moe, qwen3, qwen2 and llama",
             weights.file().path(), printable(architecture));
    }
    Binder binder(weights);
    return dense ? bind_dense(binder) : bind_qwen35(binder);
}

}  // namespace quern
