// The wide product, of f16 rows that rows.comp has scaled into range.
#version 460
#include "common.glsl"

layout(constant_id = 8) const int ROWS = 128;
layout(constant_id = 9) const int CHANNELS = 128;
layout(constant_id = 10) const int ROW_TEAMS = 2;
layout(constant_id = 11) const int STEP = 32;
layout(constant_id = 12) const int STAGES = 1;
layout(constant_id = 13) const int POOL_QUADS = 1;
layout(constant_id = 14) const bool GROUPED = false;

layout(push_constant) uniform Arguments {
    Address inputs;
    Address weights;
    Address results;
    ConstFloats row_scales;
    ConstInts pieces;
    int all_rows;
    int channels;
    int depth;
    int result_stride;
    int first_expert;
    int experts;
};

#include "tiles.glsl"
#define BLOCK(name) product_##name
#define BLOCK_ROWS ROWS
#define BLOCK_COLUMNS CHANNELS
#define BLOCK_ROW_TEAMS ROW_TEAMS
#define BLOCK_COUNT 1
#include "block.glsl"

const int STEP_QUADS = STEP / 8;
const int STRIDE = STEP_QUADS + 1;
/// Lines that the block copies at once: the input's rows, and then the weights'.
const int PASS = THREADS / STEP_QUADS;
const int PASSES = (ROWS + CHANNELS) / PASS;

void main() {
    // The grid's x and z are the rows: blocks that run together keep both operands in the last cache.
    int first_row = (block_z() * int(gl_NumWorkGroups.x) + block_x()) * ROWS;
    int rows = all_rows;
    int expert = 0;
    if (GROUPED) {
        expert = pieces.at[3 * block_z()] - first_expert;
        if (expert < 0 || expert >= experts) return;
        first_row = pieces.at[3 * block_z() + 1] + block_x() * ROWS;
        rows = pieces.at[3 * block_z() + 1] + pieces.at[3 * block_z() + 2];
    }
    const int first_channel = block_y() * CHANNELS;
    if (first_row >= rows) return;
    const int own_line = thread() >> findLSB(STEP_QUADS);
    const int own_quad = thread() & (STEP_QUADS - 1);
    ConstWordQuads own_inputs = ConstWordQuads(advanced(inputs, first_row, 2 * depth));
    ConstWordQuads own_weights = ConstWordQuads(advanced(weights, expert * channels + first_channel, 2 * depth));
    const int quads = depth >> 3;

    int sources[PASSES];
    uvec4 waiting[PASSES];
    UNROLL for (int i = 0; i < PASSES; ++i) {
        const int line = i * PASS + own_line;
        const bool is_input = i * PASS < ROWS;
        sources[i] = (is_input ? min(line, rows - first_row - 1) : min(line - ROWS, channels - first_channel - 1)) * quads + own_quad;
        waiting[i] = (is_input ? own_inputs : own_weights).at[sources[i]];
    }
    product_clear(0);
    ROLLED for (int next = STEP_QUADS, stage = 0; next <= quads; next += STEP_QUADS) {
        UNROLL for (int i = 0; i < PASSES; ++i) pool[stage + (i * PASS + own_line) * STRIDE + own_quad] = waiting[i];
        barrier();
        const int ahead = min(next, quads - STEP_QUADS);
        UNROLL for (int i = 0; i < PASSES; ++i) waiting[i] = (i * PASS < ROWS ? own_inputs : own_weights).at[sources[i] + ahead];
        product_add(0, in_pool(stage, STRIDE, false), in_pool(stage + ROWS * STRIDE, STRIDE, false), STEP);
        if (STAGES == 1) barrier(); else stage = (ROWS + CHANNELS) * STRIDE - stage;
    }

    const int sum_stride = CHANNELS / 4 + 1;
    UNROLL for (int band = 0; band < product_BANDS; ++band) {
        barrier();
        product_store_band(0, band, 0, sum_stride);
        barrier();
        ROLLED for (int i = thread(); i < product_BAND * CHANNELS / 8; i += THREADS) {
            const int line = i >> findLSB(CHANNELS / 8);
            const int run = i & (CHANNELS / 8 - 1);
            const int row = first_row + band * product_BAND + line;
            if (row >= rows || first_channel + 8 * run >= channels) continue;
            WordQuads(advanced(results, row, 2 * result_stride)).at[(first_channel >> 3) + run] =
                narrow_bf16(pool_run(line * sum_stride + 2 * run) * row_scales.at[row]);
        }
    }
}
