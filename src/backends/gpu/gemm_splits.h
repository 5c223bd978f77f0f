#pragma once

#include "backends/gpu/packed_gemm.h"

/// How a dense GEMM cuts its depth, so that its blocks fill the device and end together.
namespace quern::gpu {

/// The values of all splits' parts. It grows with the rows, as the workspace must, though the splits become fewer.
uint64_t split_capacity(int32_t rows, int32_t stride, const DeviceTraits& traits);

/// Takes a product that is not split, and returns its quickest form by an estimate. `resident` blocks share a
/// multiprocessor, and `parts` has room for split_capacity.
PackedGemm with_splits(const PackedGemm& whole, uint16_t* parts, const DeviceTraits& traits, int32_t resident);

}  // namespace quern::gpu
