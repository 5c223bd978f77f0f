// scale_rows of backends/gpu/kernel_table.h.
#version 460
#include "common.glsl"
#include "batch.glsl"

layout(constant_id = 8) const int WIDTH = 8;

layout(push_constant) uniform Arguments {
    Counts counts;
    Address source;
    Address destination;
    Floats scales;
};

const int RUNS = WIDTH / 8;
const int THREAD_RUNS = (RUNS + THREADS - 1) / THREADS;

void main() {
    const int row = block_z() * int(gl_NumWorkGroups.x) + block_x();
    if (row >= counts.rows) return;
    uvec4 held[THREAD_RUNS];
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) held[i] = ConstWordQuads(advanced(source, row, 2 * WIDTH)).at[min(i * THREADS + thread(), RUNS - 1)];
    float largest = 0;
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) largest = max(largest, largest_magnitude(widen_bf16(held[i])));
    const int exponent = clamp(int(floatBitsToUint(max_block(largest)) >> 23) - 127 - 14, -100, 113);
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
        const Run values = widen_bf16(held[i]) * ldexp(1.0, -exponent);
        const int run = i * THREADS + thread();
        if (run < RUNS) WordQuads(advanced(destination, row, 2 * WIDTH)).at[run] = narrow_f16(Run(values[0].xzyw, values[1].xzyw));
    }
    if (thread() == 0) scales.at[row] = ldexp(1.0, exponent);
}
