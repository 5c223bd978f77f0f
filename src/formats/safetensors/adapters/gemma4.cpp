#include <algorithm>

#include "base/fail.h"
#include "formats/safetensors/adapters.h"
#include "formats/safetensors/checkpoint.h"

namespace quern::safetensors {
namespace {

/// A size of the global layers. transformers wrote it as `older_name` at first, and now lists it for each such layer.
int64_t size_in_global_layers(const Checkpoint& checkpoint, const char* name, const char* older_name,
                              int64_t fallback) {
    if (checkpoint.has(older_name)) return checkpoint.size(older_name);
    for (const Json& layer : checkpoint.config.value("per_layer_config", Json::object())) {
        if (layer.contains(name)) return layer[name].get<int64_t>();
    }
    return fallback;
}

/// The pairs past the turning share stand still, which GGUF says by dividing their angles by a huge number.
std::vector<float> proportional_divisors(const Json& rope, int64_t head_size) {
    if (rope.value("rope_type", "") != "proportional" || rope.value("factor", 1.0) != 1)
        fail("Gemma 4's global layers must have RoPE of type proportional, without a factor");
    std::vector<float> divisors(std::clamp<int64_t>(head_size, 2, 512) / 2, 1e30F);
    const double share = std::clamp(rope.value("partial_rotary_factor", 1.0), 0.0, 1.0);
    std::fill_n(divisors.begin(), static_cast<size_t>(share * static_cast<double>(divisors.size())), 1.0F);
    return divisors;
}

}  // namespace

void adapt_gemma4(Checkpoint& checkpoint) {
    Json& config = checkpoint.config;
    Metadata& metadata = checkpoint.metadata;
    checkpoint.require("hidden_activation", "gelu_pytorch_tanh");
    checkpoint.require("use_bidirectional_attention", "vision");
    if (!checkpoint.has("tie_word_embeddings")) config["tie_word_embeddings"] = true;
    const int64_t sliding_head = checkpoint.size("head_dim");
    // per_layer_config leaves out whatever equals the other layers' size.
    const int64_t unlisted_head = checkpoint.has("per_layer_config") ? sliding_head : 512;
    const int64_t global_head = size_in_global_layers(checkpoint, "head_dim", "global_head_dim", unlisted_head);
    const Json ropes = config.at("rope_parameters");
    // The keys without a suffix describe the global layers.
    config["head_dim"] = global_head;
    config["rope_parameters"] = {{"rope_theta", ropes.at("full_attention").at("rope_theta")}};
    convert_config(checkpoint);
    checkpoint.derive_vector("rope_freqs.weight", proportional_divisors(ropes.at("full_attention"), global_head));
    metadata.set_number(checkpoint.key("rope.freq_base_swa"), ropes.at("sliding_attention").at("rope_theta"));
    for (const char* name : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
        metadata.set_integer(checkpoint.key(name), sliding_head);

    const auto count = [&](const char* name) {
        return checkpoint.has(name) && config[name] != 0 ? checkpoint.size(name) : 0;
    };
    const int64_t sharing = count("num_kv_shared_layers");
    metadata.set_integer(checkpoint.key("attention.shared_kv_layers"), sharing);
    metadata.set_integer(checkpoint.key("embedding_length_per_layer_input"), count("hidden_size_per_layer_input"));
    // The key is set only where a checkpoint departs from the published ones, whose GGUF files go without it.
    const bool is_bidirectional = checkpoint.has("use_bidirectional_attention");
    if (is_bidirectional != (count("hidden_size_per_layer_input") == 0))
        metadata.set_flag(checkpoint.key("attention.bidirectional_images"), is_bidirectional);
    if (checkpoint.has("final_logit_softcapping"))
        metadata.set_number(checkpoint.key("final_logit_softcapping"), config["final_logit_softcapping"]);
    if (config.value("enable_moe_block", false)) {
        metadata.set_integer(checkpoint.key("expert_count"), checkpoint.size("num_experts"));
        metadata.set_integer(checkpoint.key("expert_used_count"), checkpoint.size("top_k_experts"));
        metadata.set_integer(checkpoint.key("expert_feed_forward_length"),
                             checkpoint.size(checkpoint.has("moe_intermediate_size") ? "moe_intermediate_size"
                                                                                     : "expert_intermediate_size"));
    }

    const int64_t sliding_kv_heads = checkpoint.size("num_key_value_heads");
    const int64_t global_kv_heads =
        config.value("attention_k_eq_v", false)
            ? size_in_global_layers(checkpoint, "num_key_value_heads", "num_global_key_value_heads", sliding_kv_heads)
            : sliding_kv_heads;
    const std::vector<int64_t> slides = convert_sliding_windows(checkpoint);
    std::vector<int64_t> kv_heads;
    std::vector<int64_t> inner_widths;
    for (int64_t layer = 0; layer < std::ssize(slides); ++layer) {
        const bool doubled = config.value("use_double_wide_mlp", false) && layer >= std::ssize(slides) - sharing;
        kv_heads.push_back(slides[layer] != 0 ? sliding_kv_heads : global_kv_heads);
        inner_widths.push_back(checkpoint.size("intermediate_size") * (doubled ? 2 : 1));
    }
    metadata.set_integers(checkpoint.key("attention.head_count_kv"), kv_heads);
    metadata.set_integers(checkpoint.key("feed_forward_length"), inner_widths);

    checkpoint.names = {{"embed_tokens_per_layer.weight", "per_layer_token_embd.weight"},
                        {"per_layer_model_projection.weight", "per_layer_model_proj.weight"},
                        {"per_layer_projection_norm.weight", "per_layer_proj_norm.weight"},
                        {"per_layer_input_gate.weight", "inp_gate.weight"},
                        {"per_layer_projection.weight", "proj.weight"},
                        {"post_per_layer_input_norm.weight", "post_norm.weight"},
                        {"layer_scalar", "layer_output_scale.weight"},
                        {"router.proj.weight", "ffn_gate_inp.weight"},
                        {"router.scale", "ffn_gate_inp.scale"},
                        {"router.per_expert_scale", "ffn_down_exps.scale"},
                        {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                        {"experts.down_proj", "ffn_down_exps.weight"},
                        {"pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"},
                        {"post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"},
                        {"post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"}};
}

void adapt_gemma4_assistant(Checkpoint& checkpoint) {
    adapt_gemma4(checkpoint);
    // These choose a part of the vocabulary to score. Quern scores all of it.
    std::erase_if(checkpoint.stored, [](const auto& entry) { return entry.first.starts_with("masked_embedding."); });
    const auto output = checkpoint.stored.find("post_projection.weight");
    if (output == checkpoint.stored.end() || output->second.shape.empty())
        fail("the assistant lacks the tensor post_projection.weight");
    checkpoint.metadata.set_integer(checkpoint.key("embedding_length_out"), output->second.shape[0]);
    checkpoint.metadata.set_integer(checkpoint.key("nextn_predict_layers"), checkpoint.size("num_hidden_layers"));
    checkpoint.names.insert({{"pre_projection.weight", "nextn.pre_projection.weight"},
                             {"post_projection.weight", "nextn.post_projection.weight"}});
}

}  // namespace quern::safetensors
