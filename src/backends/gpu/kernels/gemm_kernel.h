#pragma once

#include "backends/gpu/kernels/direct_gemm.h"
#include "backends/gpu/kernels/interleaved_gemm.h"

namespace quern::gpu::kernels {

/// The GEMM of host tiles for blocks of that many rows.
template <class Unit, int rows>
using GemmKernel = std::conditional_t<
    Unit::kind == MatrixUnit::dpas && rows == 256, DirectGemm<Unit>,
    std::conditional_t<Unit::kind == MatrixUnit::mma, InterleavedGemm<Unit, rows>, TileGemm<Unit, rows>>>;

}  // namespace quern::gpu::kernels
