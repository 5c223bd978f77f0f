// llama, qwen2 and qwen3: attention in every layer.

#include "models/binder.h"

namespace quern {

Model bind_dense(Binder& binder) {
    Model model = binder.frame();
    // llama.cpp's converter interleaves the halves of Llama's queries and keys.
    const op::Rope rope = binder.rope(binder.weights().file().architecture() == "llama");
    for (int32_t index = model.first_layer; index < binder.own_layers().end(); ++index) {
        Layer& layer = model.layers.emplace_back();
        binder.bind_attention(layer, index, rope, false);
        binder.bind_ffn(layer, index, "ffn_norm");
    }
    return model;
}

}  // namespace quern
