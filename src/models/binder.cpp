#include "models/binder.h"

#include <algorithm>
#include <array>
#include <cmath>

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

Matrix Binder::matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows) {
    return weights_.matrix(tensor_name(layer, name) + ".weight", columns, rows);
}

Matrix Binder::mixer_matrix(int32_t layer, std::string_view name, int64_t columns, int64_t rows) {
    const bool on_host = layer < std::min(layers_, weights_.placement().mixer_layers);
    return weights_.matrix(tensor_name(layer, name) + ".weight", columns, rows, on_host);
}

op::NormWeights Binder::norm(int32_t layer, std::string_view name, int32_t count) {
    return {weights_.floats(tensor_name(layer, name) + ".weight", count), epsilon_};
}

Model Binder::frame() {
    const int64_t vocabulary = weights_.file().tensor("token_embd.weight").rows();
    Model model;
    model.embedding = weights_.matrix("token_embd.weight", width_, vocabulary);
    model.final_norm = norm("output_norm.weight");
    model.head = weights_.has("output.weight") ? weights_.matrix("output.weight", width_, vocabulary) : model.embedding;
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

Address Binder::attention_bias(const Layer& layer, int32_t index) {
    constexpr std::array names{"attn_q.bias", "attn_k.bias", "attn_v.bias"};
    const auto present = [&](const char* name) { return weights_.has(tensor_name(index, name)); };
    if (std::none_of(names.begin(), names.end(), present)) return {};
    std::vector<Weights::Floats> parts;
    for (size_t i = 0; i < names.size(); ++i) {
        const int32_t rows = layer.projections[i].rows;
        parts.push_back(present(names[i]) ? weights_.later(tensor_name(index, names[i]), rows)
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
    const int64_t queries = int64_t{heads_} * head_size_;
    const int64_t keys = int64_t{kv_heads} * head_size_;
    layer.mixer_norm = norm(index, "attn_norm", width_);
    layer.projections = {mixer_matrix(index, "attn_q", width_, gated ? 2 * queries : queries),
                         mixer_matrix(index, "attn_k", width_, keys), mixer_matrix(index, "attn_v", width_, keys)};
    layer.mixer_output = mixer_matrix(index, "attn_output", queries, width_);

    op::Attention attention{.bias = attention_bias(layer, index), .heads = heads_, .gated = gated, .rope = rope};
    if (const auto architecture = weights_.file().architecture();
        architecture.starts_with("qwen3") || architecture.starts_with("dflash")) {
        attention.query_norm = norm(index, "attn_q_norm", head_size_);
        attention.key_norm = norm(index, "attn_k_norm", head_size_);
    }
    attention.cache = {.heads = kv_heads, .head_size = head_size_};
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
    layer.ffn = {weights_.matrix(tensor_name(index, "ffn_gate.weight"), width_, inner, on_host),
                 weights_.matrix(tensor_name(index, "ffn_up.weight"), width_, inner, on_host),
                 weights_.matrix(tensor_name(index, "ffn_down.weight"), inner, width_, on_host)};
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
    layer.ffn = {matrix(index, "ffn_gate_shexp", width_, inner), matrix(index, "ffn_up_shexp", width_, inner),
                 matrix(index, "ffn_down_shexp", inner, width_)};
    const std::string joined = tensor_name(index, "ffn_gate_up_exps.weight");
    const auto half = [&](const char* name, int32_t part) {
        return weights_.has(joined) ? weights_.stack(joined, width_, inner, count, on_host, part, 2)
                                    : weights_.stack(tensor_name(index, name), width_, inner, count, on_host);
    };
    layer.mixture =
        Mixture{{.router = matrix(index, "ffn_gate_inp", width_, count),
                 .shared_gate = matrix(index, "ffn_gate_inp_shexp", width_, 1),
                 .used = used},
                {half("ffn_gate_exps.weight", 0), half("ffn_up_exps.weight", 1),
                 weights_.stack(tensor_name(index, "ffn_down_exps.weight"), inner, width_, count, on_host)}};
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
