// AddSplitsArgs of backends/gpu/packed_gemm.h.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "parts.glsl"

layout(push_constant) uniform Arguments {
    Counts counts;
    Address body_sums;
    Address tail_sums;
    Address results;
    int most_rows;
    int stride;
    int first_channel;
    int tail_channel;
    int body_splits;
    int tail_splits;
};

void main() {
    const int row = block_z() * int(gl_NumWorkGroups.x) + block_x();
    const int channel = first_channel + 8 * (block_y() * THREADS + thread());
    if (row >= counts.rows || channel >= stride) return;
    const bool in_tail = channel >= tail_channel;
    const int splits = in_tail ? tail_splits : body_splits;
    const int skipped = in_tail ? tail_channel : 0;
    const Address sums = (in_tail ? tail_sums : body_sums) + 2 * uint(channel - skipped);
    const Run sum = sum_of_parts(sums, row, splits, most_rows, stride - skipped);
    WordQuads(advanced(results, row, 2 * stride)).at[channel / 8] = narrow_bf16(sum);
}
