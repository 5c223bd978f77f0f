#pragma once

#include <cstddef>
#include <span>

#include "formats/tensor_type.h"

/// Conversion between floats and blocks as GGUF stores them. In both directions the values fill whole blocks, `stored`
/// has exactly stored_bytes(type, values.size()) bytes, and it may lie at any address.
namespace quern {

void dequantise(TensorType type, std::span<const std::byte> stored, std::span<float> values);

/// Searches for the scales with the least squared error. A value that is not finite is an Error, except for the
/// float types. The table types are only read.
void quantise(TensorType type, std::span<const float> values, std::span<std::byte> stored);

/// Many times quicker than `quantise`, and somewhat less exact. The values must be finite to mean anything.
void round_to_q3_k(std::span<const float> values, std::span<std::byte> stored);

}  // namespace quern
