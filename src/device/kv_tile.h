#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/kv_layout.h"

/// Scalar host code for the tiles of device/kv_layout.h. `token` counts within the page. Rotation is the caller's.
namespace quern {

/// Fails unless kernels can read both of its types.
void require_kv_types(const KvCache& cache);

void store_kv_row(TensorType type, int32_t head_size, std::byte* tile, int32_t token, const float* values);
void load_kv_row(TensorType type, int32_t head_size, const std::byte* tile, int32_t token, float* values);

/// Rotates each run of `run` values, a power of two. The rotation is its own inverse.
void walsh_hadamard(std::span<float> values, int32_t run);

}  // namespace quern
