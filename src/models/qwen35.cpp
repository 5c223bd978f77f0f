// Qwen3.5, 3.6 and 3.8: Gated DeltaNet, with gated attention in every fourth layer.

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
    layer.projections = {
        binder.mixer_matrix(index, "attn_qkv", width, channels, {in_rounds(2 + rounds, delta_head_size)}),
        binder.mixer_matrix(index, "attn_gate", width, values, {in_rounds(rounds, delta_head_size)}),
        binder.mixer_matrix(index, "ssm_alpha", width, value_heads, {layer.heads}),
        binder.mixer_matrix(index, "ssm_beta", width, value_heads, {layer.heads})};
    layer.mixer = op::DeltaNet{.key_heads = static_cast<int32_t>(own.count),
                               .value_heads = static_cast<int32_t>(own.count * rounds),
                               .conv = floats("ssm_conv1d.weight", channels * delta_conv_taps,
                                              in_rounds(2 + rounds, delta_head_size * delta_conv_taps)),
                               .decay_rate = floats("ssm_a", value_heads, layer.heads),
                               .decay_bias = floats("ssm_dt.bias", value_heads, layer.heads),
                               .norm = binder.norm(index, "ssm_norm", delta_head_size)};
    layer.mixer_output = binder.mixer_matrix(index, "ssm_out", values, width, {{}, in_rounds(rounds, delta_head_size)});
}

}  // namespace

Model bind_qwen35(Binder& binder) {
    Model model = binder.frame();
    const op::Rope rope = binder.rope(false);
    const int32_t interval = binder.size("full_attention_interval", 4);
    const auto listed = binder.metadata().integers(binder.key("attention.recurrent_layers"));
    if (!listed.empty() && std::ssize(listed) < binder.layers()) {
        fail("{} has {} entries for {} layers", binder.key("attention.recurrent_layers"), listed.size(),
             binder.layers());
    }
    for (int32_t index = model.first_layer; index < binder.own_layers().end(); ++index) {
        Layer& layer = model.layers.emplace_back();
        if (listed.empty() ? (index + 1) % interval != 0 : listed[index] != 0) {
            bind_delta_net(binder, layer, index);
        } else {
            binder.bind_attention(layer, index, rope, true);
        }
        binder.bind_ffn(layer, index, "post_attention_norm");
    }
    return model;
}

}  // namespace quern
