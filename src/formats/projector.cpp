#include "formats/projector.h"

#include <algorithm>
#include <filesystem>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "formats/safetensors/folder.h"

namespace quern {
namespace {

namespace fs = std::filesystem;

/// What lies beside the model and, where the hub's cache has it in a subfolder, at the top of its repository.
std::vector<fs::path> neighbours_of(const fs::path& model) {
    std::vector<fs::path> found;
    std::error_code unlisted;
    for (fs::path folder = model.parent_path();; folder = folder.parent_path()) {
        if (folder == model.parent_path() || folder.parent_path().filename() == "snapshots")
            found.insert(found.end(), fs::directory_iterator(folder, unlisted), {});
        if (!folder.has_relative_path()) return found;
    }
}

}  // namespace

ModelFile open_projector(const std::string& path, bool maps) {
    ModelFile file =
        is_folder(path) ? safetensors::open_vision(path) : ModelFile::open(ModelSource{.path = path, .maps = maps});
    if (file.metadata().find_text("clip.projector_type") != "qwen3vl_merger")
        fail("{} is not a vision projector of the Qwen3.5 family", path);
    return file;
}

std::string find_projector(const ModelFile& model) {
    if (!model.architecture().starts_with("qwen35")) return {};
    if (is_folder(model.path())) return safetensors::has_vision(model.path()) ? model.path() : "";
    const std::string own = ascii_upper(fs::path(model.path()).filename().string());
    std::vector<std::pair<ptrdiff_t, std::string>> found;
    for (const fs::path& entry : neighbours_of(fs::absolute(model.path()))) {
        std::string name = ascii_upper(entry.filename().string());
        if (name.find("MMPROJ") == std::string::npos || !name.ends_with(".GGUF")) continue;
        try {
            if (open_projector(entry.string()).metadata().integer("clip.vision.projection_dim") !=
                model.tensor("token_embd.weight").columns())
                continue;
        } catch (const Error& error) {
            log::debug("{}", error.what());
            continue;
        }
        // Of several, the one whose name is most like the model's.
        if (name.starts_with("MMPROJ-")) name.erase(0, name.find('-') + 1);
        found.emplace_back(name.begin() - std::ranges::mismatch(name, own).in1, entry.string());
    }
    return found.empty() ? "" : std::ranges::min(found).second;
}

}  // namespace quern
