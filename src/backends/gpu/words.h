#pragma once

#include <cstdint>

namespace quern::gpu {

/// Registers that move to and from memory together.
template <int count>
struct alignas(count * 4 < 16 ? count * 4 : 16) Words {
    uint32_t at[count];
};

template <int count>
struct alignas(count * 4 < 16 ? count * 4 : 16) Floats {
    float at[count];
};

/// The 16-bit formats.
enum class Half : uint8_t { f16, bf16 };

}  // namespace quern::gpu
