// op::Reduce, with a block for each row.
#version 460

#include "common.glsl"
#include "batch.glsl"

layout(constant_id = 8) const int PARTS = 1;

layout(push_constant) uniform Arguments {
    Counts counts;
    Address parts[8];
    Address spent;
    Address residual;
    Address weights;
    Address output_values;
    Address output_runs;
    float epsilon;
    int width;
};

void main() {
    const int row = block_x();
    if (row >= counts.rows) return;
    const Address own = advanced(residual, row, 4 * width);
    float squares = 0;
    for (int column = 8 * thread(); column < width; column += 8 * THREADS) {
        precise Run values = load_run(own, column);
        UNROLL for (int part = 0; part < PARTS; ++part) values += load_run(advanced(parts[part], row, 4 * width), column);
        store_run(own, column, values);
        store_run(advanced(spent, row, 4 * width), column, Run(0));
        squares += sum_of_squares(values);
    }
    if (weights == 0) return;
    const float factor = inversesqrt(sum_block(squares) / width + epsilon);
    for (int column = 8 * thread(); column < width; column += 8 * THREADS) {
        store_values(InputRows(output_values, output_runs, width), row, column,
                     matrixCompMult(load_run(own, column) * factor, load_run(weights, column)));
    }
}
