// What lies between the products of a mixture of experts, as in backends/gpu/kernels/experts.cpp.
#version 460
#include "common.glsl"
#include "batch.glsl"

const int ROUTE = 0, SORT = 1, SPREAD = 2, MIX = 3;

layout(constant_id = 8) const int JOB = 0;
layout(constant_id = 9) const int EXPERTS = 1;
layout(constant_id = 10) const int USED = 1;
layout(constant_id = 11) const int FIRST_CHOICE = 0;
layout(constant_id = 12) const int END_CHOICE = 1;
layout(constant_id = 13) const bool NARROW = false;

const int PIECE_ROWS = 256;

struct Choice {
    int expert;
    float weight;
};
ARRAY(Choices, Choice, 4)

layout(push_constant) uniform Arguments {
    Counts counts;
    Choices choices;
    Ints places;
    Ints pieces;
    Ints pair_count;
    Address input_values;
    Address input_runs;
    Address output_values;
    Address residual;
    Address norm;
    float epsilon;
    int width;
    int output_stride;
    int most_routed;
    int piece_count;
};

#define EACH_RUN for (int column = 8 * thread(); column < width; column += 8 * THREADS)

shared int ranked[EXPERTS];
shared Choice best[USED];
shared ivec2 counted[THREADS];

void route(int row, OutputRows logits) {
    // Integers in the order of the floats, since a driver may compare a NaN in any way, and ranks must stay distinct.
    for (int i = thread(); i < EXPERTS; i += THREADS) {
        const int bits = floatBitsToInt(load_value(logits, row, i));
        ranked[i] = bits < 0 ? -(bits & 0x7fffffff) : bits;
    }
    if (thread() == 0) choices.at[row * (USED + 1) + USED] = Choice(0, sigmoid(load_value(logits, row, EXPERTS)));
    barrier();
    for (int i = thread(); i < EXPERTS; i += THREADS) {
        const int own = ranked[i];
        int rank = 0;
        for (int other = 0; other < EXPERTS; ++other) rank += int(other < i ? ranked[other] >= own : ranked[other] > own);
        if (rank < USED) best[rank] = Choice(i, load_value(logits, row, i));
    }
    barrier();
    if (thread() >= USED) return;
    float total = 0;
    for (int i = 0; i < USED; ++i) total += exp(best[i].weight - best[0].weight);
    choices.at[row * (USED + 1) + thread()] = Choice(best[thread()].expert, exp(best[thread()].weight - best[0].weight) / total);
}

int expert_of(int pair) { return pair % (USED + 1) == USED ? EXPERTS : choices.at[pair].expert; }

void sort(int expert) {
    const int pairs = counts.rows * (USED + 1);
    ivec2 own = ivec2(0);
    for (int pair = thread(); pair < pairs; pair += THREADS) own += ivec2(expert_of(pair) < expert, expert_of(pair) == expert);
    counted[thread()] = own;
    barrier();
    int start = 0;
    int count = 0;
    int place = 0;
    for (int i = 0; i < THREADS; ++i) {
        start += counted[i].x;
        count += counted[i].y;
        place += i < thread() ? counted[i].y : 0;
    }
    for (int pair = thread(); pair < pairs; pair += THREADS) {
        if (expert_of(pair) == expert) places.at[pair] = start + place++;
    }
    const int first = start / PIECE_ROWS + expert;
    const int end = expert + 1 == EXPERTS ? piece_count : (start + count) / PIECE_ROWS + expert + 1;
    for (int i = thread(); first + i < end; i += THREADS) {
        const int done = min(i * PIECE_ROWS, count);
        pieces.at[3 * (first + i)] = expert;
        pieces.at[3 * (first + i) + 1] = start + done;
        pieces.at[3 * (first + i) + 2] = min(count - done, PIECE_ROWS);
    }
    if (expert + 1 == EXPERTS && thread() == 0) pair_count.at[0] = start + count;
}

void spread(int row) {
    EACH_RUN {
        const uvec4 values = ConstWordQuads(advanced(input_values, row, 2 * width)).at[column >> 3];
        for (int i = 0; i < USED; ++i) WordQuads(advanced(output_values, places.at[row * (USED + 1) + i], 2 * width)).at[column >> 3] = values;
    }
}

void add_outputs(int row, OutputRows outputs) {
    const Address own = advanced(residual, row, 4 * width);
    float squares = 0;
    EACH_RUN {
        Run values = load_run(own, column);
        UNROLL for (int choice = FIRST_CHOICE; choice < END_CHOICE; ++choice) {
            const int pair = row * (USED + 1) + choice;
            const int place = NARROW ? pair : choice == USED ? most_routed + row : places.at[pair];
            values += choices.at[pair].weight * load_values(outputs, place, column);
        }
        store_run(own, column, values);
        squares += sum_of_squares(values);
    }
    if (norm == 0) return;
    const float factor = inversesqrt(sum_block(squares) / width + epsilon);
    EACH_RUN store_values(InputRows(input_values, input_runs, width), row, column, matrixCompMult(load_run(own, column) * factor, load_run(norm, column)));
}

void main() {
    if (JOB != SORT && block_x() >= counts.rows) return;
    const OutputRows outputs = OutputRows(output_values, output_stride, NARROW);
    if (JOB == ROUTE) route(block_x(), outputs);
    if (JOB == SORT) sort(block_x());
    if (JOB == SPREAD) spread(block_x());
    if (JOB == MIX) add_outputs(block_x(), outputs);
}
