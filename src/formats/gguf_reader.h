#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/model_file.h"

namespace quern {

/// The parts of a name like NAME-00002-of-00003.gguf.
struct SplitName {
    std::string stem;
    int32_t number = 0;  ///< from 1
    int32_t count = 0;
    std::string extension;

    static std::optional<SplitName> parse(std::string_view path);
    std::string part(int32_t part_number) const;
};

/// Opens a GGUF file, with all the other parts if it is one of a split model.
ModelFile open_gguf(const std::string& path, bool maps = true);

}  // namespace quern
