#pragma once

#include <string>
#include <vector>

#include "formats/gguf_names.h"

/// Which of a repository's files make up a model, by their paths.
namespace quern::hub {

using Paths = std::vector<std::string>;

struct Wanted {
    std::string quantisation;  ///< empty for the default
    std::string file;          ///< overrides the rest
    std::vector<GgufRole> roles;
};

struct Selection {
    /// The file to open. Empty for safetensors, where it is the folder.
    std::string gguf;
    Paths files;
};

/// An Error, which calls the files `source`, unless they hold the whole of such a model.
Selection select_model(const Paths& files, const Wanted& wanted, const std::string& source);

/// The best projector or drafter for that model, with its parts. Empty if there is none.
Paths select_side_file(const Paths& files, GgufRole role, const std::string& model);

}  // namespace quern::hub
