#include "formats/projector.h"

#include <algorithm>
#include <filesystem>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "formats/safetensors/folder.h"

namespace quern {

ModelFile open_projector(const std::string& path) {
    ModelFile file = is_folder(path) ? safetensors::open_vision(path) : ModelFile::open(path);
    if (file.metadata().find_text("clip.projector_type") != "qwen3vl_merger")
        fail("{} is not a vision projector of the Qwen3.5 family", path);
    return file;
}

std::string find_projector(const ModelFile& model) {
    namespace fs = std::filesystem;
    if (!model.architecture().starts_with("qwen35")) return {};
    if (is_folder(model.path())) return safetensors::has_vision(model.path()) ? model.path() : "";
    const std::string own = ascii_upper(fs::path(model.path()).filename().string());
    std::vector<std::pair<ptrdiff_t, std::string>> found;
    std::error_code unlisted;
    for (const auto& entry : fs::directory_iterator(fs::absolute(model.path()).parent_path(), unlisted)) {
        std::string name = ascii_upper(entry.path().filename().string());
        if (name.find("MMPROJ") == std::string::npos || !name.ends_with(".GGUF")) continue;
        try {
            if (open_projector(entry.path().string()).metadata().integer("clip.vision.projection_dim") !=
                model.tensor("token_embd.weight").columns())
                continue;
        } catch (const Error& error) {
            log::debug("{}", error.what());
            continue;
        }
        // Of several, the one whose name is most like the model's.
        if (name.starts_with("MMPROJ-")) name.erase(0, name.find('-') + 1);
        found.emplace_back(name.begin() - std::ranges::mismatch(name, own).in1, entry.path().string());
    }
    return found.empty() ? "" : std::ranges::min(found).second;
}

}  // namespace quern
