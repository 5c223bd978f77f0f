// Renames and rearranges a checkpoint's tensors.

#include "formats/safetensors/folder.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/fail.h"
#include "formats/blocks.h"
#include "formats/printable.h"

namespace quern::safetensors {
namespace {

using Names = std::map<std::string_view, std::string_view>;

const Names outer_names{{"embed_tokens.weight", "token_embd.weight"},
                        {"lm_head.weight", "output.weight"},
                        {"norm.weight", "output_norm.weight"}};

const Names mtp_names{{"mtp.fc.weight", "nextn.eh_proj.weight"},
                      {"mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight"},
                      {"mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight"},
                      {"mtp.norm.weight", "nextn.shared_head_norm.weight"}};

const Names layer_names{{"input_layernorm", "attn_norm"},       {"post_attention_layernorm", "ffn_norm"},
                        {"self_attn.q_proj", "attn_q"},         {"self_attn.k_proj", "attn_k"},
                        {"self_attn.v_proj", "attn_v"},         {"self_attn.o_proj", "attn_output"},
                        {"self_attn.q_norm", "attn_q_norm"},    {"self_attn.k_norm", "attn_k_norm"},
                        {"mlp.gate_proj", "ffn_gate"},          {"mlp.up_proj", "ffn_up"},
                        {"mlp.down_proj", "ffn_down"},          {"linear_attn.in_proj_qkv", "attn_qkv"},
                        {"linear_attn.in_proj_z", "attn_gate"}, {"linear_attn.in_proj_a", "ssm_alpha"},
                        {"linear_attn.in_proj_b", "ssm_beta"},  {"linear_attn.conv1d", "ssm_conv1d"},
                        {"linear_attn.norm", "ssm_norm"},       {"linear_attn.out_proj", "ssm_out"}};

bool remove_prefix(std::string_view& text, std::string_view prefix) {
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
}

/// Empty for a tensor that a language model does not use.
std::string gguf_name(const std::string& original, bool hybrid, int64_t layers) {
    std::string_view name = original;
    remove_prefix(name, "model.");
    remove_prefix(name, "language_model.");
    if (name.starts_with("visual.") || name.ends_with("rotary_emb.inv_freq")) return {};
    if (outer_names.contains(name)) return std::string(outer_names.at(name));
    if (mtp_names.contains(name)) return fmt::format("blk.{}.{}", layers, mtp_names.at(name));
    const bool mtp = remove_prefix(name, "mtp.");
    if (remove_prefix(name, "layers.")) {
        int32_t index = 0;
        std::from_chars(name.begin(), name.end(), index);
        const std::string layer = fmt::format("blk.{}.", mtp ? layers + index : index);
        name.remove_prefix(name.find('.') + 1);
        if (name == "linear_attn.A_log") return layer + "ssm_a";
        if (name == "linear_attn.dt_bias") return layer + "ssm_dt.bias";
        const size_t dot = name.rfind('.');
        if (const auto found = layer_names.find(name.substr(0, dot)); found != layer_names.end() && dot != name.npos) {
            return fmt::format("{}{}{}", layer,
                               hybrid && found->second == "ffn_norm" ? "post_attention_norm" : found->second,
                               name.substr(dot));
        }
    }
    fail("the tensor {} is not one that Quern knows", printable(original));
}

/// From unit `first`, each run of `outer` x `inner` units is transposed. A unit is `unit` values.
struct Shuffle {
    int64_t unit = 0;
    int64_t first = 0;
    int64_t outer = 0;
    int64_t inner = 0;
};

struct Conversion {
    enum class Arithmetic : uint8_t { none, add_one, negated_exp };

    TensorInfo info;
    TensorType stored_type = TensorType::f32;
    MappedTensor place;
    Arithmetic arithmetic = Arithmetic::none;
    Shuffle shuffle;

    TensorData read() const {
        TensorData data = place.read();
        if (shuffle.unit > 0) {
            auto moved = std::make_shared<std::vector<std::byte>>(data.bytes.begin(), data.bytes.end());
            const auto bytes = static_cast<int64_t>(stored_bytes(stored_type, shuffle.unit));
            const int64_t run = shuffle.outer * shuffle.inner;
            for (int64_t i = 0; i < info.values() / shuffle.unit - shuffle.first; ++i) {
                const int64_t target = i / run * run + i % shuffle.inner * shuffle.outer + i % run / shuffle.inner;
                std::copy_n(&data.bytes[(shuffle.first + i) * bytes], bytes,
                            &(*moved)[(shuffle.first + target) * bytes]);
            }
            data = {*moved, moved};
        }
        if (info.type == stored_type && arithmetic == Arithmetic::none) return data;
        auto values = std::make_shared<std::vector<float>>(info.values());
        dequantise(stored_type, data.bytes, *values);
        for (float& value : *values) {
            if (arithmetic != Arithmetic::none)
                value = arithmetic == Arithmetic::add_one ? value + 1 : -std::exp(value);
        }
        return {std::as_bytes(std::span(*values)), values};
    }
};

Shuffle shuffle_for(const TensorInfo& tensor, const Metadata& metadata) {
    const auto is = [&](std::string_view role) { return tensor.name.find(role) != std::string::npos; };
    const int64_t row = tensor.rank == 1 ? 1 : tensor.columns();
    const std::string_view architecture = metadata.text("general.architecture");
    // Llama's RoPE turns neighbouring channels in GGUF, and the two halves of a head in a checkpoint.
    if (architecture == "llama" && (is(".attn_q.") || is(".attn_k.")))
        return {row, 0, 2, metadata.integer("llama.attention.key_length") / 2};
    if (architecture != "qwen35") return {};
    // A checkpoint groups value heads by their key head; GGUF takes the key heads in turn.
    const int64_t key_heads = metadata.integer("qwen35.ssm.group_count");
    const int64_t group = metadata.integer("qwen35.ssm.time_step_rank") / key_heads;
    if (group == 1) return {};
    if (is(".attn_qkv.") || is(".ssm_conv1d.")) return {128 * row, 2 * key_heads, key_heads, group};
    if (is(".attn_gate.")) return {128 * row, 0, key_heads, group};
    if (is(".ssm_out.")) return {128, 0, key_heads, group};
    if (is(".ssm_a") || is(".ssm_beta.") || is(".ssm_dt.")) return {row, 0, key_heads, group};
    return {};
}

Conversion plan(std::string name, const StoredTensor& stored, const Metadata& metadata) {
    Conversion conversion{{std::move(name), type_of(stored)}, type_of(stored), stored.place};
    TensorInfo& info = conversion.info;
    std::vector<int64_t> shape = stored.shape;
    if (shape.size() == 3 && shape[1] == 1) shape.erase(shape.begin() + 1);
    const auto sensible = [](int64_t size) { return size > 0 && size <= INT32_MAX; };
    const bool shaped = (shape.size() == 1 || shape.size() == 2) && std::all_of(shape.begin(), shape.end(), sensible);
    if (shaped) std::copy(shape.rbegin(), shape.rend(), info.shape.begin());
    if (!shaped || info.bytes() != stored.place.bytes.size())
        fail("the tensor {} has a shape that does not match its bytes", info.name);
    info.rank = static_cast<int32_t>(shape.size());
    if (info.rank == 1 || info.name.ends_with("ssm_conv1d.weight")) info.type = TensorType::f32;

    if (info.rank == 1 && metadata.text("general.architecture") == "qwen35") {
        if (info.name.ends_with("norm.weight") && !info.name.ends_with("ssm_norm.weight"))
            conversion.arithmetic = Conversion::Arithmetic::add_one;
        if (info.name.ends_with("ssm_a")) conversion.arithmetic = Conversion::Arithmetic::negated_exp;
    }
    const Shuffle& shuffle = conversion.shuffle = shuffle_for(info, metadata);
    if (shuffle.unit > 0) {
        const int64_t units = info.values() / shuffle.unit - shuffle.first;
        if (info.values() % shuffle.unit != 0 || shuffle.inner < 1 || units < 1 ||
            units % (shuffle.outer * shuffle.inner) != 0) {
            fail("the tensor {} does not have the heads that config.json gives", info.name);
        }
    }
    return conversion;
}

/// In the hub's cache a model's folder is named after a commit.
std::string name_of(const std::string& folder) {
    const std::filesystem::path path = std::filesystem::canonical(folder);
    if (path.parent_path().filename() != "snapshots") return path.filename().string();
    const std::string repository = path.parent_path().parent_path().filename().string();
    return repository.substr(repository.rfind("--") == std::string::npos ? 0 : repository.rfind("--") + 2);
}

ModelFile convert(const std::string& folder) {
    const Json whole = read_json(folder, "config.json", true);
    if (whole.contains("quantization_config"))
        fail("{} is quantised for another engine; use its GGUF or original weights", folder);
    const Json config = whole.value("text_config", whole);
    Metadata metadata;
    const auto rope_divisors = std::make_shared<std::vector<float>>(convert_config(config, metadata));
    const std::string architecture(metadata.text("general.architecture"));
    const int64_t layers = metadata.integer(architecture + ".block_count");
    const bool tied = whole.value("tie_word_embeddings", config.value("tie_word_embeddings", false));

    std::vector<Conversion> conversions;
    std::vector<TensorInfo> tensors;
    int64_t vocabulary = 0;
    for (const auto& [original, stored] : read_tensors(folder)) {
        std::string name = gguf_name(original, architecture == "qwen35", layers);
        if (name.empty() || (tied && name == "output.weight")) continue;
        const TensorInfo& tensor =
            tensors.emplace_back(conversions.emplace_back(plan(std::move(name), stored, metadata)).info);
        if (tensor.name == "token_embd.weight" && tensor.columns() >= 32) vocabulary = tensor.rows();
        if (!tensor.name.ends_with("nextn.eh_proj.weight")) continue;
        metadata.set_integer(architecture + ".block_count", layers + 1);
        metadata.set_integer(architecture + ".nextn_predict_layers", 1);
    }
    if (vocabulary == 0) fail("{} lacks the tensor embed_tokens.weight", folder);
    const auto is_head = [](const TensorInfo& tensor) { return tensor.name == "output.weight"; };
    if (!tied && std::none_of(tensors.begin(), tensors.end(), is_head))
        fail("{} lacks the tensor lm_head.weight", folder);
    if (!rope_divisors->empty())
        tensors.push_back({"rope_freqs.weight", TensorType::f32, 1, {std::ssize(*rope_divisors), 1, 1, 1}});
    metadata.set_text("general.name", name_of(folder));
    convert_tokenizer(folder, config, vocabulary, metadata);
    convert_generation_config(read_json(folder, "generation_config.json", false), metadata);
    return {folder, std::move(metadata), std::move(tensors),
            [conversions = std::move(conversions), rope_divisors](size_t index) {
                return index < conversions.size() ? conversions[index].read()
                                                  : TensorData{std::as_bytes(std::span(*rope_divisors)), rope_divisors};
            }};
}

}  // namespace

TensorType type_of(const StoredTensor& stored) {
    const std::map<std::string_view, TensorType> types{
        {"F32", TensorType::f32}, {"F16", TensorType::f16}, {"BF16", TensorType::bf16}};
    if (!types.contains(stored.dtype))
        fail("a tensor has the type {}; F32, F16 and BF16 are supported", printable(stored.dtype));
    return types.at(stored.dtype);
}

ModelFile open_folder(const std::string& folder) {
    try {
        return convert(folder);
    } catch (const Json::exception& error) {
        fail("a file in {} does not have the form that transformers writes: {}", folder, printable(error.what(), 200));
    }
}

}  // namespace quern::safetensors
