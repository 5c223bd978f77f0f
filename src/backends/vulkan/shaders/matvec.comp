// The GEMV of backends/gpu/matvec_parts.h, for 1 to 64 rows. Its two ways of multiplying give a row the same bits.
#version 460
#ifdef COOPERATIVE
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#define ONE_ROW
#endif
#define WITHIN_TEAMS
#include "common.glsl"
#include "batch.glsl"
#include "dot_bytes.glsl"
#include "activation.glsl"
#include "weights.glsl"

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
/// Whether the shape's rows end within a block.
layout(constant_id = 29) const bool RAGGED = false;
/// See Adapter::fetches_ahead.
layout(constant_id = 32) const bool AHEAD = false;

layout(push_constant) uniform Arguments {
    Address matrices[4];
    ConstInts row_count;
    ConstWordPairs input_values;
    Address input_runs;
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

shared float row_factors[ROWS];

int first_row;
int rows;

/// These two are as in backends/gpu/kernels/matvec_block.h.
vec4 input_terms(int format, vec4 stored) {
    precise const vec2 totals = groups(format) == 1 ? vec2(stored.z + stored.w) : stored.zw;
    precise const vec2 terms = kinds(format) == 2 ? totals : totals * -code_zero(format);
    return vec4(stored.xy, terms);
}

/// Without a branch, since the optimiser would take a minute over its many copies.
float add_run(float sum, bool one_group, bool has_minima, vec4 factors, vec2 dots, vec4 inputs) {
    const vec2 offsets = mix(inputs.zw, vec2(0), bvec2(has_minima));
    precise const float low = fma(inputs.x, dots.x, offsets.x);
    precise const float high = fma(inputs.y, dots.y, mix(offsets.y, low, one_group));
    precise float first = fma(factors.x, mix(low, high, one_group), sum);
    first = mix(first, fma(factors.z, inputs.z, first), has_minima);
    precise float second = fma(factors.y, high, first);
    second = mix(second, fma(factors.w, inputs.w, second), has_minima);
    return mix(second, first, one_group);
}

#ifdef COOPERATIVE
#include "matvec_tiles.glsl"
#else
#include "matvec_lanes.glsl"
#endif

/// The threads that finish a row.
const int ROW_THREADS = BLOCK_CHANNELS / 8;

/// As lane_channels in backends/gpu/matvec_parts.h.
int block_channels(int format, int channels) { return ENDING == STORE && USED == 0 && float_kind(format) != 0 && channels <= 64 ? 4 : BLOCK_CHANNELS; }

/// Tells apart the matrices that need different code. An absent one's is 0.
int kind_of(int format, int channels) { return channels == 0 ? 0 : block_channels(format, channels) == 4 ? -format : format; }

/// What a block multiplies: a matrix, and for a gated activation then the up matrix.
struct Part {
    Address matrix;
    int kind;
    int first_weight_row;
};

/// Where a stored block's channels lie in their matrix, and that matrix's in the output.
struct Stored {
    int first_channel;
    int end_channel;
    int first_result;
};

/// Takes matrix `index` if the block, counted from that matrix's first, is not one of an earlier matrix.
void consider(int index, int format, int channels, int first_result, int expert, inout int block, inout Part part, inout Stored stored) {
    const int width = block_channels(format, channels);
    if (channels > 0 && block >= 0) {
        part = Part(matrices[index], kind_of(format, channels), expert * channels + block * width);
        stored = Stored(block * width, min(channels, (block + 1) * width), first_result);
    }
    block -= ceil_div(channels, width);
}

void multiply_if(bool is_new, int format, int channels, Part part, int which) {
    if (channels == 0 || !is_new || part.kind != kind_of(format, channels)) return;
    multiply(part.matrix, format, part.first_weight_row, block_channels(format, channels) / 4, which);
}

/// Matrices of one kind share their code. The cases are written out: a driver may decline to unroll a loop over them,
/// and then no format is a constant.
void multiply_part(Part part, int which) {
    const ivec4 kinds = ivec4(kind_of(FORMAT_0, CHANNELS_0), kind_of(FORMAT_1, CHANNELS_1), kind_of(FORMAT_2, CHANNELS_2), kind_of(FORMAT_3, CHANNELS_3));
    multiply_if(true, FORMAT_0, CHANNELS_0, part, which);
    multiply_if(kinds.y != kinds.x, FORMAT_1, CHANNELS_1, part, which);
    multiply_if(kinds.z != kinds.x && kinds.z != kinds.y, FORMAT_2, CHANNELS_2, part, which);
    multiply_if(kinds.w != kinds.x && kinds.w != kinds.y && kinds.w != kinds.z, FORMAT_3, CHANNELS_3, part, which);
}

/// Of eight channels.
Run normed_total(int which, int row, int run) {
    precise const Run values = total(which, row, 2 * run) * row_factors[row];
    return values;
}

void main() {
    first_row = block_x() * ROWS;
    rows = ROWS == 1 ? 1 : min(row_count.at[0] - first_row, ROWS);
    if (rows <= 0) return;
    const int block_row = thread() >> log2_of(ROW_THREADS);
    const int run = thread() & (ROW_THREADS - 1);
    int row = first_row + block_row;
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
    const bool finishes = block_row < rows;

    const int first_channel = BLOCK_CHANNELS * block_y();
    Run residual = Run(0);
    Run weights = Run(0);
#define FETCH_ADDENDS \
    if (ENDING == ADD && finishes) { \
        residual = load_run(results, row * OUTPUT_STRIDE + first_channel + 8 * run); \
        if (next_weight != 0) weights = load_run(next_weight, first_channel + 8 * run); \
    }
    // Where registers allow, the block does not wait for them at its very end.
#ifndef COOPERATIVE
    FETCH_ADDENDS
#endif

    Stored stored = Stored(first_channel, 0, 0);
    Part part = Part(matrices[0], FORMAT_0, first_channel);
    if (ENDING == STORE) {
        int block = block_y();
        if (!takes_shared) consider(0, FORMAT_0, CHANNELS_0, FIRST_0, expert, block, part, stored);
        consider(1, FORMAT_1, CHANNELS_1, FIRST_1, expert, block, part, stored);
        consider(2, FORMAT_2, CHANNELS_2, FIRST_2, expert, block, part, stored);
        consider(3, FORMAT_3, CHANNELS_3, FIRST_3, expert, block, part, stored);
    }
    // The last teams have the fewest runs.
    for (int i = TEAMS - 1 - team(); i < rows; i += TEAMS) {
        const float factor = input_squares == 0 ? 1 : norm_factor(input_squares, first_row + i, COLUMNS, EPSILON);
        if (lane() == 0) row_factors[i] = factor;
    }
    ROLLED for (int which = 0; which < (ENDING == ACTIVATE && is_gated(ACTIVATION) ? 2 : 1); ++which) {
        if (ENDING == ACTIVATE) {
            const int weight_row = expert * CHANNELS_0 + first_channel;
            if (takes_shared) part = which == 0 ? Part(matrices[2], FORMAT_2, weight_row) : Part(matrices[3], FORMAT_3, weight_row);
            else part = which == 0 ? Part(matrices[0], FORMAT_0, weight_row) : Part(matrices[1], FORMAT_1, weight_row);
        }
        multiply_part(part, which);
    }
#ifdef COOPERATIVE
    FETCH_ADDENDS
#endif
    barrier();
    if (!finishes) return;

    const int channel = stored.first_channel + 8 * run;
    precise Run values = normed_total(0, block_row, run);
    const InputRows next = InputRows(next_values, next_runs, CHANNELS_0);
    if (ENDING == STORE) {
        Floats row_results = Floats(advanced(results, row, 4 * OUTPUT_STRIDE));
        UNROLL for (int i = 0; i < 8; ++i) {
            if (channel + i < stored.end_channel) row_results.at[stored.first_result + channel + i] = values[i / 4][i % 4];
        }
    } else if (ENDING == ACTIVATE) {
        const Run up = is_gated(ACTIVATION) ? normed_total(1, block_row, run) : Run(0);
        store_values(next, row, channel, activated(ACTIVATION, values, up, results, next_weight, expert * CHANNELS_0 + channel));
    } else {
        values += residual;
        store_run(results, row * OUTPUT_STRIDE + channel, values);
        if (next_weight == 0) return;
        const float squares = sum_threads(sum_of_squares(values), 2);
        if ((run & 1) == 0) next_squares.at[row * (CHANNELS_0 / 16) + (channel >> 4)] = squares;
        store_values(next, row, channel, matrixCompMult(values, weights));
    }
}
