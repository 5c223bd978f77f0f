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
    const auto floats = [&](std::string_view name, int64_t count) {
        return binder.weights().floats(Binder::tensor_name(index, name), count);
    };

    layer.mixer_norm = binder.norm(index, "attn_norm", width);
    layer.projections = {binder.mixer_matrix(index, "attn_qkv", width, channels),
                         binder.mixer_matrix(index, "attn_gate", width, values),
                         binder.mixer_matrix(index, "ssm_alpha", width, value_heads),
                         binder.mixer_matrix(index, "ssm_beta", width, value_heads)};
    layer.mixer = op::DeltaNet{.key_heads = key_heads,
                               .value_heads = value_heads,
                               .conv = floats("ssm_conv1d.weight", channels * delta_conv_taps),
                               .decay_rate = floats("ssm_a", value_heads),
                               .decay_bias = floats("ssm_dt.bias", value_heads),
                               .norm = binder.norm(index, "ssm_norm", delta_head_size)};
    layer.mixer_output = binder.mixer_matrix(index, "ssm_out", values, width);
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
    for (int32_t index = 0; index < binder.layers(); ++index) {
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
