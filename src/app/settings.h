#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "chat/chat_settings.h"
#include "engine/settings.h"
#include "formats/hub.h"

/// Everything that a user can set. app/settings_table.h gives each field its flags, variable and help.
namespace quern {

struct ModelSettings {
    std::string path;
    std::string hub_name;  ///< owner/name[:quant]; at most one of this and `path` is set
    std::string draft_hub_name;
    HubOptions hub;
    std::string quantisation;  ///< to apply on load
    std::string alias;         ///< the name in API replies; empty means the file's
    bool maps = true;
    /// Whether a vision encoder that no flag names is looked for.
    bool finds_projector = true;
    bool forbids_rope_scaling = false;
    /// llama.cpp's PATTERN=BUFFER rules, which mean something only once the file's tensors are known.
    std::vector<std::string> tensor_overrides;
    /// How long a step of a GPU's first check may take; 0 skips the check.
    int32_t device_check_seconds = 120;
};

struct ServerSettings {
    std::string host = "127.0.0.1";
    int32_t port = 8080;
    std::string api_prefix;
    std::vector<std::string> api_keys;
    std::vector<std::string> allowed_origins;
    std::vector<std::string> allowed_hosts;
    std::string tls_key_file;
    std::string tls_certificate_file;
    int32_t timeout_seconds = 120;
    int32_t queue_limit = 128;
    bool slots_route = true;
    std::string slot_folder;
    std::optional<Pooling> pooling;  ///< absent means the model's
    bool console = true;
    /// Where the console looks for models, beside the usual caches.
    std::vector<std::string> model_folders;
    /// After so long without a request, the model is unloaded until the next. 0 means never.
    int32_t idle_seconds = 0;
    bool keeps_prompts = false;
};

struct Settings {
    ModelSettings model;
    EngineSettings engine;
    ChatSettings chat;
    ServerSettings server;
};

}  // namespace quern
