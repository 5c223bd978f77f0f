// Qwen2 and Qwen2.5: attention with biases.

#include "models/architecture.h"
#include "models/binder.h"
#include "models/blocks/attention.h"
#include "models/blocks/mlp.h"

namespace quern::arch {
namespace {

LayerCode qwen2_layer(Binder& binder, int32_t index) {
    const op::NormWeights attention_norm = binder.norm(index, "attn_norm");
    const block::Attention attention(binder, index, {.window = block::sliding_window_of(binder, index)});
    const op::NormWeights mlp_norm = binder.norm(index, "ffn_norm");
    const block::Mlp mlp(binder, index);
    return [=](Builder& b) {
        b.add(attention(b, b.norm(attention_norm)));
        b.add(mlp(b, b.norm(mlp_norm)));
    };
}

}  // namespace

Architecture qwen2() {
    return {.name = "qwen2",
            .bind_layer = qwen2_layer,
            .checkpoint = {.model_types = {"qwen2"}, .has_sliding_windows = true}};
}

}  // namespace quern::arch
