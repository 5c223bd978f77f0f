#include "lab/build.h"

#include <filesystem>

#include "base/ascii.h"
#include "base/dynamic_library.h"
#include "base/system.h"

namespace quern::lab {

std::string build_name() {
    return std::string(trim_white_space(QUERN_BUILD));
}

std::string backend_builder() {
    const std::filesystem::path folder = std::filesystem::path(executable_path()).parent_path();
    const std::filesystem::path script = folder.parent_path() / "scripts" / "add-backend";
    return !on_windows && folder.filename() == "build" && std::filesystem::exists(script) ? script.string() : "";
}

}  // namespace quern::lab
