#pragma once

#include "backends/gpu/operand_resolver.h"
#include "backends/gpu/runtime.h"

namespace quern::gpu {

/// Chooses the kernels for a segment's operations.
Recording record_segment(Runtime& runtime, const SegmentSpec& spec, const Resolver& resolve,
                         const tables::Tables* tables);

uint64_t activation_bytes(int32_t rows, bool small_batch, ActivationRole role, int32_t width);

}  // namespace quern::gpu
