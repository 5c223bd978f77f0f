// add_and_norm of backends/gpu/kernels.h.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "parts.glsl"

layout(push_constant) uniform Arguments {
    Counts counts;
    Address addend;
    Address bias;
    Address stream;
    Address post_norm;
    Address next_norm;
    Address normed_values;
    Address normed_runs;
    float scale;
    int width;
    int addend_stride;
    bool small_batch;
    int parts;
    int most_rows;
};

#include "residual.glsl"

Run add_result(Run values, int row, int column) {
    if (small_batch) values += load_values(OutputRows(addend, addend_stride, true), row, column);
    else values += sum_of_parts(addend + 2 * uint(column), row, parts, most_rows, addend_stride);
    if (bias != 0) values += load_run(bias, column);
    return values;
}

void main() {
    const int row = block_z() * int(gl_NumWorkGroups.x) + block_x();
    if (row < counts.rows) join_residual(row, addend != 0);
}
