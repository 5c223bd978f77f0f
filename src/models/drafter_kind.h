#pragma once

#include <cstdint>

namespace quern {

enum class DrafterKind : uint8_t { none, mtp, dflash, small_model };

/// As `--spec-type` has it.
constexpr const char* name_of(DrafterKind kind) {
    constexpr const char* names[]{"none", "draft-mtp", "draft-dflash", "draft-simple"};
    return names[static_cast<int>(kind)];
}

}  // namespace quern
