#include "formats/hub/caches.h"

#include <algorithm>
#include <functional>
#include <tuple>

#include "base/ascii.h"
#include "base/files.h"
#include "base/system.h"
#include "formats/hub.h"

namespace quern {
namespace hub {
namespace {

namespace fs = std::filesystem;

std::string with_separator(std::string repository, const char* separator) {
    return repository.replace(repository.find('/'), 1, separator);
}

CachedCopy copy_in_folder(const fs::path& folder) {
    CachedCopy copy{folder};
    std::error_code absent;
    for (const fs::path& entry :
         fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied, absent)) {
        if (is_file(entry.string())) copy.files.push_back(entry.lexically_relative(folder).generic_string());
    }
    return copy;
}

/// llama.cpp used to keep every file in one folder, as OWNER_NAME_FILE.
CachedCopy copy_by_prefix(const fs::path& folder, const std::string& repository) {
    CachedCopy copy{folder, with_separator(repository, "_") + "_"};
    std::error_code absent;
    for (const fs::path& entry : fs::directory_iterator(folder, absent)) {
        const std::string name = entry.filename().string();
        if (name.starts_with(copy.prefix) && is_file(entry.string()))
            copy.files.push_back(name.substr(copy.prefix.size()));
    }
    return copy;
}

std::vector<fs::path> snapshots_in(const fs::path& folder) {
    std::error_code absent;
    std::vector<fs::path> snapshots(fs::directory_iterator(folder / "snapshots", absent), {});
    const std::string main = main_commit(folder);
    std::ranges::sort(snapshots, std::greater{}, [&](const fs::path& snapshot) {
        return std::tuple(snapshot.filename() == main, fs::last_write_time(snapshot, absent));
    });
    return snapshots;
}

}  // namespace

fs::path hub_home() {
    return environment_variable("HF_HOME").value_or(user_cache_folder() + "/huggingface");
}

fs::path repository_folder(const fs::path& cache, const std::string& repository) {
    return cache / ("models--" + with_separator(repository, "--"));
}

std::string main_commit(const fs::path& repository_folder) {
    const std::string reference = (repository_folder / "refs/main").string();
    return is_file(reference) ? std::string(trim_white_space(read_text_file(reference))) : "";
}

std::vector<CachedCopy> cached_copies(const std::string& repository) {
    std::vector<CachedCopy> copies;
    for (const fs::path& cache : model_cache_folders()) {
        for (const fs::path& snapshot : snapshots_in(repository_folder(cache, repository)))
            copies.push_back(copy_in_folder(snapshot));
        copies.push_back(copy_by_prefix(cache, repository));
        // LM Studio's layout.
        copies.push_back(copy_in_folder(cache / repository));
    }
    std::erase_if(copies, [](const CachedCopy& copy) { return copy.files.empty(); });
    for (CachedCopy& copy : copies) std::ranges::sort(copy.files);
    return copies;
}

}  // namespace hub

std::vector<std::filesystem::path> model_cache_folders() {
    namespace fs = std::filesystem;
    const fs::path home = home_folder();
    std::vector<fs::path> folders{environment_variable("HF_HUB_CACHE").value_or((hub::hub_home() / "hub").string()),
                                  environment_variable("LLAMA_CACHE").value_or(user_cache_folder() + "/llama.cpp"),
                                  home / ".lmstudio" / "models", home / ".cache" / "lm-studio" / "models"};
    for (fs::path& folder : folders) folder = (fs::absolute(folder) / "").lexically_normal().parent_path();
    return folders;
}

}  // namespace quern
