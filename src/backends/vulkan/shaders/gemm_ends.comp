// What comes before and after gemm.comp: scale_rows and add_splits of backends/gpu/packed_gemm.h.
#version 460
#include "common.glsl"
#include "batch.glsl"

/// 0 for scale_rows.
layout(constant_id = 8) const int SPLITS = 0;
layout(constant_id = 9) const int WIDTH = 8;

layout(push_constant) uniform Arguments {
    Counts counts;
    Address source;
    Address destination;
    Floats scales;
    int most_rows;
};

const int RUNS = WIDTH / 8;
const int THREAD_RUNS = (RUNS + THREADS - 1) / THREADS;

uvec4 load_quad(int row, int run) { return ConstWordQuads(advanced(source, row, 2 * WIDTH)).at[run]; }
void store_quad(int row, int run, uvec4 quad) { WordQuads(advanced(destination, row, 2 * WIDTH)).at[run] = quad; }

void scale(int row) {
    uvec4 held[THREAD_RUNS];
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) held[i] = load_quad(row, min(i * THREADS + thread(), RUNS - 1));
    float largest = 0;
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) largest = max(largest, largest_magnitude(widen_bf16(held[i])));
    const int exponent = clamp(int(floatBitsToUint(max_block(largest)) >> 23) - 127 - 14, -100, 113);
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
        const Run values = widen_bf16(held[i]) * ldexp(1.0, -exponent);
        if (i * THREADS + thread() < RUNS) store_quad(row, i * THREADS + thread(), narrow_f16(Run(values[0].xzyw, values[1].xzyw)));
    }
    if (thread() == 0) scales.at[row] = ldexp(1.0, exponent);
}

void add_splits(int row, int run) {
    Run sum = Run(0);
    UNROLL for (int split = 0; split < SPLITS; ++split) sum += widen_bf16(load_quad(split * most_rows + row, run));
    store_quad(row, run, narrow_bf16(sum));
}

void main() {
    const int row = block_z() * int(gl_NumWorkGroups.x) + block_x();
    if (row >= counts.rows) return;
    const int run = block_y() * THREADS + thread();
    if (SPLITS == 0) scale(row); else if (run < RUNS) add_splits(row, run);
}
