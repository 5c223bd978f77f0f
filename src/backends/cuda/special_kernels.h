#pragma once

#include "backends/gpu/recording.h"

/// The kernels that CUDA has on top of the shared ones.
namespace quern::gpu {

// For fp8 products. Each row becomes E4M3 bytes and one scale.
Launch quantise_rows(const Batch& batch, const InputRows& input, uint8_t* codes, float* scales);
Launch expand_eight_bit(const PackedMatrix& matrix, uint8_t* codes, float* scales);
/// As finish_product, for sums that still lack both scales. cuBLASLt takes a scale for each row only on Hopper.
Launch finish_eight_bit(const GemmProduct& product, const OutputRows& sums, const float* input_scales,
                        const float* weight_scales);

// Hopper only.
constexpr int32_t hopper_attention_queries(int32_t head_size) {
    return head_size > 256 ? 64 : 128;
}
constexpr bool hopper_attends(const KvCache& cache) {
    return cache.head_size == 64 || cache.head_size == 128 || cache.head_size == 256 || cache.head_size == 512;
}
Launch hopper_attend(const AttentionArgs& attention);
/// Takes panels, blocks of 64, 128, 192 or 256 rows, and an input that interleave_rows has made for those.
Launch hopper_panel_gemm(const PackedGemm& product, const DeviceTraits& traits);
/// The result has whole blocks of rows, and whole panels of columns. A grouped product's blocks are its experts'.
Launch interleave_rows(const GemmProduct& product, int32_t block_rows, uint16_t* interleaved);
/// Gives the bits of the other GEMV of panels, to which it leaves the products of few rows.
std::vector<Launch> hopper_matvec(const Matvec& product, const DeviceTraits& traits);
Launch hopper_int8_gemm(const Int8Gemm& product, const DeviceTraits& traits);

}  // namespace quern::gpu
