#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "formats/mapped_tensor.h"
#include "formats/model_file.h"
#include "formats/safetensors/family.h"

/// A Hugging Face folder, presented as llama.cpp's converter would have written it.
namespace quern::safetensors {

ModelFile open_folder(const std::string& folder, const Families& families);
/// An Error if a weight file is missing or cut short.
void require_whole_weights(const std::string& folder);

bool has_vision(const std::string& folder);
/// Its patch embedding is one tensor, v.patch_embd.frames, with both frames of each colour in turn.
ModelFile open_vision(const std::string& folder);

struct StoredTensor {
    std::string dtype;
    std::vector<int64_t> shape;  ///< contiguous dimension last
    MappedTensor place;
};

/// An Error unless it is F32, F16 or BF16.
TensorType type_of(const StoredTensor& stored);

/// Of every weight file in the folder, by the checkpoint's names.
std::map<std::string, StoredTensor> read_tensors(const std::string& folder);

/// An empty object if the file is absent and not required.
Json read_json(const std::string& folder, const std::string& name, bool required);

struct GgufName {
    /// Empty for a tensor that a language model does not use.
    std::string name;
    /// Where a checkpoint has a tensor for each expert, and GGUF one for all.
    std::optional<int32_t> expert;
};

/// MTP layers follow the model's `layers`. An Error if the tensor is unknown.
GgufName gguf_name(const std::string& original, const Family& family, int64_t layers);

/// The architecture's name and its family. An Error that names the model's type if there is none.
const Families::value_type& find_family(const Json& config, const Families& families);
/// Sets the architecture's keys, and returns the divisors of Llama 3's RoPE if it has them.
std::vector<float> convert_config(const Json& config, std::string_view architecture, const Family& family,
                                  Metadata& metadata);
void convert_generation_config(const Json& config, Metadata& metadata);
void convert_tokenizer(const std::string& folder, const Json& config, int64_t vocabulary, Metadata& metadata);

}  // namespace quern::safetensors
