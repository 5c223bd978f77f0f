// The embedding: each thread decodes 32 columns of its row's token into f32.
#version 460
#define ONE_ROW
#include "common.glsl"
#include "batch.glsl"
#include "weights.glsl"

layout(constant_id = 8) const int FORMAT = 0;
layout(constant_id = 9) const bool HAS_DRAFTS = false;

layout(push_constant) uniform Arguments {
    Address matrix;
    Address residual;
    Counts counts;
    ConstRows rows;
    ConstInts drafts;
    Address tables;
    int columns;
};

void main() {
    const int run = block_y() * THREADS + thread();
    if (block_x() >= counts.rows || 32 * run >= columns) return;
    int token = rows.at[block_x()].token;
    if (HAS_DRAFTS && token < 0) token = max(drafts.at[max(-1 - token, 0)], 0);
    WeightRun weights;
    if (float_kind(FORMAT) == 0) weights = decode_run(fetch_run(matrix, FORMAT, columns, token, run), tables, FORMAT, run);
    UNROLL for (int step = 0; step < 8; ++step) {
        vec4 values;
        UNROLL for (int i = 0; i < 4; ++i) {
            if (float_kind(FORMAT) != 0) {
                values[i] = load_column(matrix, FORMAT, columns, token, 32 * run + 4 * step + i).x;
            } else {
                const int group = step * groups(FORMAT) / 8;
                const int code = bitfieldExtract(int(weights.codes[step].x), 8 * i, 8);
                values[i] = weights.scales[group].x * float(code - code_zero(FORMAT)) + weights.minima[group].x;
            }
        }
        FloatQuads(advanced(residual, block_x(), 4 * columns)).at[8 * run + step] = values;
    }
}
