#pragma once

#include <string>
#include <string_view>

#include "formats/model_file.h"

namespace quern {

struct HubOptions {
    /// llama-server's --hf-file: this file of the repository, whatever the quantisation says.
    std::string file;
    /// --hf-token. Empty: HF_TOKEN, or else the token saved by `hf auth login`.
    std::string token;
    /// --offline. HF_HUB_OFFLINE also sets it.
    bool offline = false;
    /// Whether a GGUF repository's mmproj file comes too.
    bool with_projector = true;
    std::string_view why_offline = "downloads are turned off";
};

/// Finds `owner/name[:quant]` in the Hugging Face cache and downloads what is missing, with progress on standard
/// error. In a GGUF repository `quant` chooses the file; for safetensors it means "quantise on load".
ModelSource fetch_model(std::string_view name, const HubOptions& options = {});

std::string hub_cache_folder();
/// Whether the name is that of a language model's GGUF file, or of its first part.
bool is_model_gguf(const std::string& path);

struct HubEntry {
    std::string name;
    uint64_t amount = 0;
};
/// Repositories with GGUF files, and their downloads, the most first.
std::vector<HubEntry> search_hub(const std::string& words, const std::string& token);
/// A repository's GGUF models, and their bytes.
std::vector<HubEntry> list_hub_models(const std::string& repository, const std::string& token);

/// The body of an http or https URL. One that is longer than `most_bytes` is an Error.
std::string fetch_url(const std::string& url, uint64_t most_bytes);

}  // namespace quern
