// From host tiles to plain rows: the embedding in f32, or the weights of a wide product in f16.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "weights.glsl"

layout(constant_id = 8) const int FORMAT = 0;
layout(constant_id = 9) const bool EMBEDS = false;
layout(constant_id = 10) const bool HAS_DRAFTS = false;

layout(push_constant) uniform Arguments {
    Address matrix;
    Address destination;
    Counts counts;
    ConstRows rows;
    ConstInts drafts;
    Address tables;
    int matrix_rows;
    int columns;
};

/// A block expands 32 rows by 256 columns. They are read across the rows and written along them.
shared uvec4 expanded[32][33];

void decode(int row, int run) {
    WeightRun weights;
    if (float_kind(FORMAT) == 0) weights = load_weights(matrix, tables, FORMAT, columns, row, run);
    UNROLL for (int first = 0; first < 32; first += 8) {
        vec4 values[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            if (float_kind(FORMAT) != 0) {
                values[i] = load_column(matrix, FORMAT, columns, row, 32 * run + first + i);
            } else {
                const int group = first * groups(FORMAT) / 32;
                const ivec4 codes = bitfieldExtract(ivec4(weights.codes[(first + i) / 4]), i % 4 * 8, 8);
                values[i] = weights.scales[group] * vec4(codes - code_zero(FORMAT)) + weights.minima[group];
            }
        }
        UNROLL for (int j = 0; j < 4; ++j) {
            const Run own = Run(values[0][j], values[1][j], values[2][j], values[3][j],
                                values[4][j], values[5][j], values[6][j], values[7][j]);
            if (EMBEDS && j == (row & 3)) store_run(advanced(destination, block_x(), 4 * columns), 32 * run + first, own);
            if (!EMBEDS) expanded[(row + j) & 31][(4 * run + first / 8) & 31] = narrow_f16(own);
        }
    }
}

void main() {
    if (EMBEDS) {
        const int run = block_y() * THREADS + thread();
        if (block_x() >= counts.rows || 32 * run >= columns) return;
        int token = rows.at[block_x()].token;
        if (HAS_DRAFTS && token < 0) token = max(drafts.at[max(-1 - token, 0)], 0);
        decode(token, run);
        return;
    }
    const int run = 8 * block_x() + (thread() >> 3);
    if (32 * run < columns) decode(32 * block_y() + (thread() & 7) * 4, run);
    barrier();
    const int quad = 32 * block_x() + (thread() & 31);
    for (int row = thread() >> 5; row < min(32, matrix_rows - 32 * block_y()) && 8 * quad < columns; row += 2) {
        WordQuads(advanced(destination, 32 * block_y() + row, 2 * columns)).at[quad] = expanded[row][thread() & 31];
    }
}
