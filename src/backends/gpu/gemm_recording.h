#pragma once

#include "backends/gpu/packed_gemm.h"
#include "backends/gpu/runtime.h"

namespace quern::gpu {

/// Multiplies with the GEMM that decodes its weights. Those on the host are fetched in parts.
void record_packed_gemm(const Runtime& runtime, Recording& recording, const GemmProduct& product);

/// The most rows of one expert that a block of that GEMM should take, when `experts` share `pairs` rows.
int32_t rows_in_expert_block(const Runtime& runtime, int32_t pairs, int32_t experts);

}  // namespace quern::gpu
