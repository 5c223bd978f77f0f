// Qwen3.5, 3.6 and 3.8: Gated DeltaNet, with gated attention in every fourth layer.

#include <algorithm>

#include "base/fail.h"
#include "device/delta_state.h"
#include "models/binder.h"

namespace quern {
namespace {

void bind_delta_net(Binder& binder, Layer& layer, int32_t index) {
    if (binder.size("ssm.state_size") != delta_head_size || binder.size("ssm.conv_kernel") != delta_conv_taps) {
        fail("DeltaNet must have heads of {} and a convolution of {}", delta_head_size, delta_conv_taps);
    }
    const int32_t key_heads = binder.size("ssm.group_count");
    const int32_t value_heads = binder.size("ssm.time_step_rank");
    if (value_heads % key_heads != 0) fail("{} value heads cannot share {} key heads evenly", value_heads, key_heads);
    const int64_t values = int64_t{value_heads} * delta_head_size;
    const int64_t channels = values + int64_t{2} * key_heads * delta_head_size;
    const int32_t width = binder.width();
    layer.mixer_norm = binder.norm(index, "attn_norm", width);
    layer.mixer = op::DeltaNet{};
    const Range own = binder.slice(index, key_heads, delta_head_size, {"ssm_out"});
    if (own.count == 0) return;

    // Value heads go round the key heads, and so do the channels: queries, keys, and then each round of values.
    const int32_t rounds = value_heads / key_heads;
    const auto in_rounds = [&](int32_t count, int64_t size) {
        Ranges ranges;
        for (int64_t round = 0; round < count; ++round)
            ranges.push_back(Range{round * key_heads + own.first, own.count} * size);
        return ranges;
    };
    const auto floats = [&](std::string_view name, int64_t count, const Ranges& part) {
        return binder.weights().floats(Binder::tensor_name(index, name), count, part);
    };
    layer.heads = in_rounds(rounds, 1);
    const bool on_host = binder.mixer_on_host(index);
    const std::vector<Matrix> wide = binder.projections(index, "attn_qkv_gate",
                                                        {{"attn_qkv", channels, in_rounds(2 + rounds, delta_head_size)},
                                                         {"attn_gate", values, in_rounds(rounds, delta_head_size)}},
                                                        on_host);
    const std::vector<Matrix> beta_alpha =
        binder.projections(index, "ssm_beta_alpha",
                           {{"ssm_beta", value_heads, layer.heads}, {"ssm_alpha", value_heads, layer.heads}}, on_host);
    layer.projections = {wide[0], wide[1], beta_alpha[1], beta_alpha[0]};
    // Ollama writes it without the suffix.
    const char* decay_bias = binder.weights().has(Binder::tensor_name(index, "ssm_dt")) ? "ssm_dt" : "ssm_dt.bias";
    layer.mixer = op::DeltaNet{.key_heads = static_cast<int32_t>(own.count),
                               .value_heads = static_cast<int32_t>(own.count * rounds),
                               .conv = floats("ssm_conv1d.weight", channels * delta_conv_taps,
                                              in_rounds(2 + rounds, delta_head_size * delta_conv_taps)),
                               .decay_rate = floats("ssm_a", value_heads, layer.heads),
                               .decay_bias = floats(decay_bias, value_heads, layer.heads),
                               .norm = binder.norm(index, "ssm_norm", delta_head_size)};
    layer.mixer_output = binder.mixer_matrix(index, "ssm_out", values, width, {{}, in_rounds(rounds, delta_head_size)});
}

bool is_recurrent(const Binder& binder, int32_t index) {
    const auto listed = binder.metadata().integers(binder.key("attention.recurrent_layers"));
    if (!listed.empty()) {
        if (std::ssize(listed) < binder.layers()) {
            fail("{} has {} entries for {} layers", binder.key("attention.recurrent_layers"), listed.size(),
                 binder.layers());
        }
        return listed[index] != 0;
    }
    // Ollama marks these layers by giving them no KV heads.
    const auto kv_heads = binder.metadata().integers(binder.key("attention.head_count_kv"));
    if (std::ssize(kv_heads) >= binder.layers() && std::ranges::count(kv_heads, 0) > 0) return kv_heads[index] == 0;
    return (index + 1) % binder.size("full_attention_interval", 4) != 0;
}

}  // namespace

Model bind_qwen35(Binder& binder) {
    if (!binder.metadata().find_flag(binder.key("ssm.v_head_reordered")).value_or(true))
        fail("{} is false, which is not supported", binder.key("ssm.v_head_reordered"));
    Model model = binder.frame();
    const op::Rope rope = binder.rope(false);
    for (int32_t index = model.first_layer; index < binder.own_layers().end(); ++index) {
        Layer& layer = model.layers.emplace_back();
        if (is_recurrent(binder, index)) {
            bind_delta_net(binder, layer, index);
        } else {
            binder.bind_attention(layer, index, rope, true);
        }
        binder.bind_ffn(layer, index, "post_attention_norm");
    }
    return model;
}

}  // namespace quern
