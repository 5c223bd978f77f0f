#pragma once

#include <span>

#include "backends/gpu/operands.h"
#include "device/memory.h"

/// The host's part in the two layouts of weights.
namespace quern::gpu {

uint64_t packed_bytes(TensorType type, int32_t rows, int32_t columns, bool in_panels);

/// `count` rows from `first`, a multiple of 32. They may lie below the matrix, as other experts' do.
PackedMatrix rows_of(PackedMatrix matrix, int32_t first, int32_t count, bool in_panels);

/// Into host tiles, or for a table type into panels (kernels/panels/panel.h).
void pack_on_host(const Matrix& matrix, std::span<const std::byte> stored, bool in_panels, std::byte* destination);

}  // namespace quern::gpu
