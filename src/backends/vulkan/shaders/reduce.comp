// op::Reduce, with a block for each row.
#version 460

#include "common.glsl"
#include "batch.glsl"

layout(constant_id = 12) const int PARTS = 1;

layout(push_constant) uniform Arguments {
    Counts counts;
    Address parts[8];
    Address spent;
    Address stream;
    Address post_norm;
    Address next_norm;
    Address normed_values;
    Address normed_runs;
    float scale;
    int width;
};

#include "residual.glsl"

Run add_result(Run values, int row, int column) {
    precise Run sums = values;
    UNROLL for (int part = 0; part < PARTS; ++part) sums += load_run(advanced(parts[part], row, 4 * width), column);
    store_run(advanced(spent, row, 4 * width), column, Run(0));
    return sums;
}

void main() {
    if (block_x() < counts.rows) join_residual(block_x(), true);
}
