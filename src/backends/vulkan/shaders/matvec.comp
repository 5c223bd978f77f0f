// Products of 1 to 64 rows, in integers. A block takes 16 channels; four threads, with four channels each, take a run of
// 32 columns. The order of the sums depends on the matrices alone, so a row's result is the same in any batch.
#version 460
#extension GL_EXT_spirv_intrinsics : require
#include "common.glsl"
#include "batch.glsl"
#include "activation.glsl"
#include "weights.glsl"

// OpSDot on packed bytes, spelt out because older compilers lack GL_EXT_integer_dot_product.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int dot_bytes(uint a, uint b, spirv_literal int packed_format);

const int STORE = 0, ACTIVATE = 1, ADD = 2;

layout(constant_id = 8) const int ENDING = STORE;
layout(constant_id = 9) const int ROWS = 1;
layout(constant_id = 10) const int COLUMNS = 32;
layout(constant_id = 11) const int OUTPUT_STRIDE = 0;
layout(constant_id = 12) const float EPSILON = 0;
// For each matrix. An absent one has no channels.
layout(constant_id = 13) const int FORMAT_0 = 0;
layout(constant_id = 14) const int CHANNELS_0 = 0;
layout(constant_id = 15) const int FIRST_0 = 0;
layout(constant_id = 16) const int FORMAT_1 = 0;
layout(constant_id = 17) const int CHANNELS_1 = 0;
layout(constant_id = 18) const int FIRST_1 = 0;
layout(constant_id = 19) const int FORMAT_2 = 0;
layout(constant_id = 20) const int CHANNELS_2 = 0;
layout(constant_id = 21) const int FIRST_2 = 0;
layout(constant_id = 22) const int FORMAT_3 = 0;
layout(constant_id = 23) const int CHANNELS_3 = 0;
layout(constant_id = 24) const int FIRST_3 = 0;
// Of a routed product: see Matvec in backends/gpu/kernels.h.
layout(constant_id = 25) const int USED = 0;
layout(constant_id = 26) const int FIRST_CHOICE = 0;
layout(constant_id = 27) const int CHOICES = 1;
layout(constant_id = 28) const int ACTIVATION = SWIGLU;

layout(push_constant) uniform Arguments {
    Address matrices[4];
    ConstInts row_count;
    ConstWordQuads input_values;
    ConstWordQuads input_runs;
    Address input_squares;
    // Push constants are few, so an activation's two biases take the place of these.
    Address results;
    Address next_weight;
    Address next_values;
    Address next_runs;
    Floats next_squares;
    Address tables;
    ConstInts choices;
};

const int RUNS = COLUMNS / 32;
const int SPLITS = THREADS / 4;

shared float factors[ROWS];
/// The second is the up matrix's.
shared vec4 team_sums[2][TEAMS][ROWS][4];

int first_row;
int rows;

/// Absent rows repeat the last.
int input_row(int index) { return ROWS == 1 ? (USED > 0 ? first_row : 0) : first_row + min(index, rows - 1); }

vec4 add_quantised(vec4 sum, WeightRun weights, int format, int input_run) {
    const uvec4 codes[2] = {input_runs.at[3 * input_run], input_runs.at[3 * input_run + 1]};
    const vec4 scales_and_totals = uintBitsToFloat(input_runs.at[3 * input_run + 2]);
    ivec4 dots[2] = {ivec4(0), ivec4(0)};
    UNROLL for (int i = 0; i < 32; ++i) {
        dots[i / 16][i % 4] += dot_bytes(weights.codes[i / 4][i % 4], codes[i / 16][i / 4 % 4], 0);
    }
    precise vec4 result = sum;
    UNROLL for (int group = 0; group < 2; ++group) {
        if (group >= groups(format)) continue;
        const float total = groups(format) == 1 ? scales_and_totals.z + scales_and_totals.w : scales_and_totals[2 + group];
        vec4 products = fma(vec4(scales_and_totals[group]), vec4(dots[group]), vec4(total * -code_zero(format)));
        if (groups(format) == 1) products = fma(scales_and_totals.yyyy, vec4(dots[1]), products);
        result = fma(weights.scales[group], products, result);
        if (kinds(format) == 2) result = fma(weights.minima[group], vec4(total), result);
    }
    return result;
}

/// `quads` threads share a run: 4, or 1 in a block of four channels.
void multiply(Address matrix, int format, int first_channel, int quads, int which) {
    const int channel = first_channel + (thread() & (quads - 1)) * 4;
    precise vec4 sums[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row) sums[row] = vec4(0);
    if (float_kind(format) == 0) {
        ROLLED for (int run = thread() >> 2; run < RUNS; run += SPLITS) {
            const WeightRun weights = load_weights(matrix, tables, format, COLUMNS, channel, run);
            UNROLL for (int row = 0; row < ROWS; ++row) {
                sums[row] = add_quantised(sums[row], weights, format, input_row(row) * RUNS + run);
            }
        }
    } else {
        ROLLED for (int first = thread() / quads * 8; first < COLUMNS; first += THREADS / quads * 8) {
            vec4 columns[8];
            UNROLL for (int i = 0; i < 8; ++i) columns[i] = load_column(matrix, format, COLUMNS, channel, first + i);
            UNROLL for (int row = 0; row < ROWS; ++row) {
                const Run values = widen_bf16(input_values.at[(input_row(row) * COLUMNS + first) >> 3]);
                UNROLL for (int k = 0; k < 8; ++k) sums[row] = fma(columns[k], vec4(values[k / 4][k % 4]), sums[row]);
            }
        }
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
        UNROLL for (int distance = quads; distance < LANES; distance *= 2) sums[row] += subgroupShuffleXor(sums[row], distance);
        if (lane() < quads) team_sums[which][team()][row][lane()] = sums[row];
    }
}

Run total(int which, int row, int first_quad) {
    precise Run sum = Run(0);
    UNROLL for (int i = 0; i < TEAMS; ++i) sum += Run(team_sums[which][i][row][first_quad], team_sums[which][i][row][first_quad + 1]);
    return sum * factors[row];
}

void main() {
    first_row = block_x() * ROWS;
    rows = ROWS == 1 ? 1 : min(row_count.at[0] - first_row, ROWS);
    if (rows <= 0) return;
    int row = first_row + (thread() >> 1);
    int expert = 0;
    bool takes_shared = false;
    if (USED > 0) {
        first_row = block_z() / CHOICES;
        if (first_row >= row_count.at[0]) return;
        const int choice = FIRST_CHOICE + block_z() % CHOICES;
        row = first_row * (USED + 1) + choice;
        if (ENDING == STORE) first_row = row;
        expert = choices.at[2 * row];
        takes_shared = choice == USED;
    }
    const bool finishes = thread() < 2 * rows;

    int first_channel = 16 * block_y();
    // What the ending adds to is fetched first, so that the block does not wait for it at its very end.
    Run residual = Run(0);
    Run weights = Run(0);
    if (ENDING == ADD && finishes) {
        residual = load_run(results, row * OUTPUT_STRIDE + first_channel + (thread() & 1) * 8);
        if (next_weight != 0) weights = load_run(next_weight, first_channel + (thread() & 1) * 8);
    }

    const ivec4 channels = ivec4(CHANNELS_0, CHANNELS_1, CHANNELS_2, CHANNELS_3);
    const ivec4 formats = ivec4(FORMAT_0, FORMAT_1, FORMAT_2, FORMAT_3);
    const ivec4 firsts = ivec4(FIRST_0, FIRST_1, FIRST_2, FIRST_3);
    int own = ENDING == STORE ? -1 : 0;
    int block = block_y();
    int own_channels = 0;
    int first_result = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
        if (channels[i] == 0 || (USED > 0 && takes_shared != (i >= 2))) continue;
        // As block_channels in backends/gpu/kernels.h.
        const int width = ENDING == STORE && USED == 0 && float_kind(formats[i]) != 0 && channels[i] <= 64 ? 4 : 16;
        if (ENDING == STORE) {
            if (own >= 0) continue;
            if (block >= ceil_div(channels[i], width)) {
                block -= ceil_div(channels[i], width);
                continue;
            }
            own = i;
            first_channel = block * width;
            own_channels = min(channels[i], first_channel + width);
            first_result = firsts[i];
        }
        multiply(matrices[i], formats[i], expert * channels[i] + first_channel, width / 4, ENDING == ACTIVATE ? i & 1 : 0);
    }
    // The last teams have the fewest runs.
    for (int i = TEAMS - 1 - team(); i < rows; i += TEAMS) {
        const float factor = input_squares == 0 ? 1 : norm_factor(input_squares, first_row + i, COLUMNS, EPSILON);
        if (lane() == 0) factors[i] = factor;
    }
    barrier();
    if (!finishes) return;

    const int channel = first_channel + (thread() & 1) * 8;
    precise Run values = total(0, thread() >> 1, (thread() & 1) * 2);
    const InputRows next = InputRows(next_values, next_runs, CHANNELS_0);
    if (ENDING == STORE) {
        Floats own_results = Floats(advanced(results, row, 4 * OUTPUT_STRIDE));
        UNROLL for (int i = 0; i < 8; ++i) {
            if (channel + i < own_channels) own_results.at[first_result + channel + i] = values[i / 4][i % 4];
        }
    } else if (ENDING == ACTIVATE) {
        const Run up = is_gated(ACTIVATION) ? total(1, thread() >> 1, (thread() & 1) * 2) : Run(0);
        store_values(next, row, channel, activated(ACTIVATION, values, up, results, next_weight, expert * CHANNELS_0 + channel));
    } else {
        values += residual;
        store_run(results, row * OUTPUT_STRIDE + channel, values);
        if (next_weight == 0) return;
        const float squares = sum_threads(sum_of_squares(values), 2);
        if ((thread() & 1) == 0) next_squares.at[row * (CHANNELS_0 / 16) + block_y()] = squares;
        store_values(next, row, channel, matrixCompMult(values, weights));
    }
}
