#include "formats/projector.h"

#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "formats/safetensors/folder.h"
#include "formats/side_files.h"

namespace quern {

ModelFile open_projector(const std::string& path, bool maps) {
    ModelFile file =
        is_folder(path) ? safetensors::open_vision(path) : ModelFile::open(ModelSource{.path = path, .maps = maps});
    if (file.metadata().find_text("clip.projector_type") != "qwen3vl_merger")
        fail("{} is not a vision projector of the Qwen3.5 family", path);
    return file;
}

std::string find_projector(const ModelFile& model) {
    if (is_folder(model.path())) return safetensors::has_vision(model.path()) ? model.path() : "";
    for (const SideFile& candidate : side_files_of(model, GgufRole::projector)) {
        try {
            if (open_projector(candidate.path).metadata().integer("clip.vision.projection_dim") !=
                model.tensor("token_embd.weight").columns())
                continue;
        } catch (const Error& error) {
            log::debug("{}", error.what());
            continue;
        }
        if (candidate.belongs) return candidate.path;
        log::warning("images are left out: {} is named after another model; --mmproj takes it even so", candidate.path);
        break;
    }
    return {};
}

}  // namespace quern
