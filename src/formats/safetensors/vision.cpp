// The vision encoder of a checkpoint, under an mmproj file's names.

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "formats/printable.h"
#include "formats/safetensors/folder.h"

namespace quern::safetensors {
namespace {

constexpr std::string_view prefix = "visual.";

const std::vector<std::pair<std::string_view, std::string_view>> renamings{
    {"blocks.", "v.blk."},
    {"norm1", "ln1"},
    {"norm2", "ln2"},
    {"attn.qkv", "attn_qkv"},
    {"attn.proj", "attn_out"},
    {"mlp.linear_fc1", "ffn_up"},
    {"mlp.linear_fc2", "ffn_down"},
    {"merger.norm", "v.post_ln"},
    {"merger.linear_fc1", "mm.0"},
    {"merger.linear_fc2", "mm.2"},
    {"pos_embed", "v.position_embd"},
    {"patch_embed.proj.weight", "v.patch_embd.frames"},
    {"patch_embed.proj", "v.patch_embd"}};

TensorInfo describe(std::string name, const StoredTensor& stored) {
    for (const auto& [from, to] : renamings) {
        if (const size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
    }
    TensorInfo info{std::move(name), type_of(stored), 2, {1, 1, 1, 1}};
    double values = 1;
    for (const int64_t size : stored.shape) values *= static_cast<double>(std::max<int64_t>(size, 0));
    if (values < 1 || values * type_info(info.type).block_bytes != static_cast<double>(stored.place.bytes.size()))
        fail("the tensor {} has a shape that does not match its bytes", printable(info.name));
    info.shape[1] = stored.shape.size() > 1 ? stored.shape[0] : 1;
    info.shape[0] = static_cast<int64_t>(values) / info.shape[1];
    return info;
}

}  // namespace

bool has_vision(const std::string& folder) {
    return std::ranges::any_of(read_tensors(folder),
                               [](const auto& entry) { return entry.first.find(prefix) != std::string::npos; });
}

ModelFile open_vision(const std::string& folder) {
    const Json config = read_json(folder, "config.json", true).value("vision_config", Json::object());
    Metadata metadata;
    metadata.set_text("clip.projector_type", "qwen3vl_merger");
    metadata.set_number("clip.vision.attention.layer_norm_epsilon", 1e-6);
    const std::map<std::string, std::string> keys{{"depth", "block_count"},
                                                  {"hidden_size", "embedding_length"},
                                                  {"intermediate_size", "feed_forward_length"},
                                                  {"num_heads", "attention.head_count"},
                                                  {"out_hidden_size", "projection_dim"},
                                                  {"patch_size", "patch_size"},
                                                  {"spatial_merge_size", "spatial_merge_size"}};
    for (const auto& [original, key] : keys) {
        if (!config.contains(original) || !config[original].is_number_integer())
            fail("the vision_config of {} lacks {}", folder, original);
        metadata.set_integer("clip.vision." + key, config[original]);
    }
    std::vector<TensorInfo> tensors;
    std::vector<MappedTensor> places;
    for (const auto& [name, stored] : read_tensors(folder)) {
        if (const size_t at = name.find(prefix); at != std::string::npos) {
            tensors.push_back(describe(name.substr(at + prefix.size()), stored));
            places.push_back(stored.place);
        }
    }
    return {folder, std::move(metadata), std::move(tensors),
            [places](size_t index) { return places.at(index).read(); }};
}

}  // namespace quern::safetensors
