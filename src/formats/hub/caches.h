#pragma once

#include <filesystem>
#include <string>
#include <vector>

/// Where earlier downloads lie, whichever program made them.
namespace quern::hub {

std::filesystem::path hub_home();

/// A repository's folder in a cache of `huggingface_hub`'s layout.
std::filesystem::path repository_folder(const std::filesystem::path& cache, const std::string& repository);

/// The commit that such a folder holds to be the main branch, or nothing.
std::string main_commit(const std::filesystem::path& repository_folder);

/// Some of the files of one version of a repository.
struct CachedCopy {
    std::filesystem::path folder;
    /// Before each name, where many repositories share the folder.
    std::string prefix;
    std::vector<std::string> files;

    std::filesystem::path path_of(const std::string& file) const { return folder / (prefix + file); }
};

/// In the order of the caches. Within one, the main branch comes first, and then the newest.
std::vector<CachedCopy> cached_copies(const std::string& repository);

}  // namespace quern::hub
