// Carries a slab of value channels of one head's state through a span's chunks. Everything is transposed, so that rows
// are value channels. Each product's sums pass through shared memory to become the left operand of the next.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "delta.glsl"

const int SLAB = 32;
// Sums in f32 come first in the pool, and then operands in f16.
const int STATE_STRIDE = SIZE / 4 + 1;
const int SUM_STRIDE = CHUNK / 4 + 1;
const int SECOND_SUMS_AT = SLAB * SUM_STRIDE;
const int OPERAND_AT = 2 * SLAB * SUM_STRIDE;
const int OPERAND_STRIDE = CHUNK / 8 + 1;
const int SECOND_OPERAND_AT = OPERAND_AT + SLAB * OPERAND_STRIDE;
const int POOL_QUADS = SECOND_OPERAND_AT + SLAB * OPERAND_STRIDE;

#include "tiles.glsl"
#define BLOCK(name) memory_##name
#define BLOCK_ROWS SLAB
#define BLOCK_COLUMNS SIZE
#define BLOCK_ROW_TEAMS 2
#define BLOCK_COUNT 1
#include "block.glsl"
#define BLOCK(name) tokens_##name
#define BLOCK_ROWS SLAB
#define BLOCK_COLUMNS CHUNK
#define BLOCK_ROW_TEAMS 2
#define BLOCK_COUNT 2
#include "block.glsl"

/// A thread has runs of 8 tokens of one channel.
const int OWN_RUNS = SLAB * 8 / THREADS;
#define EACH_RUN UNROLL for (int i = 0, run = thread() >> 5; i < OWN_RUNS; ++i, run += THREADS / SLAB)

int head() { return block_x() >> 2; }
int first_value() { return (block_x() & 3) * SLAB; }
int channel() { return thread() & (SLAB - 1); }
Run powers(Run exponents) { return Run(exp(exponents[0]), exp(exponents[1])); }
Run own_sums(int first, int run) { return pool_run(first + channel() * SUM_STRIDE + 2 * run); }
void set_operand(int first, int run, Run values) { pool[first + channel() * OPERAND_STRIDE + run] = narrow_f16(values); }

/// The first operand times a mixer, into the pool.
void mix_tokens(Address mixer) {
    tokens_clear(0);
    tokens_add(0, in_pool(OPERAND_AT, OPERAND_STRIDE, false), in_memory(mixer, CHUNK / 8, false), CHUNK);
    tokens_store(0, 0, SUM_STRIDE);
}

void advance(int chunk) {
    Halves values = Halves(chunk_head(chunk, conv_head(head(), 2)) + 2 * (first_value() + channel()));
    const Address keys = chunk_head(chunk, conv_head(head(), 1));
    const float last = ConstFloats(decays_of(chunk, head())).at[CHUNK - 1];
    Run decayed[OWN_RUNS];
    Run own[OWN_RUNS];
    EACH_RUN {
        decayed[i] = load_run(decays_of(chunk, head()), 8 * run);
        UNROLL for (int j = 0; j < 8; ++j) own[i][j / 4][j % 4] = float(values.at[(8 * run + j) * SIZE]);
    }

    for (int i = thread(); i < SLAB * SIZE / 8; i += THREADS) {
        pool[OPERAND_AT + i + (i >> 4)] = narrow_f16(pool_run(2 * i + (i >> 4)));
    }
    barrier();
    UNROLL for (int stream = 0; stream < 2; ++stream) {
        tokens_clear(stream);
        tokens_add(stream, in_pool(OPERAND_AT, SIZE / 8 + 1, false), in_memory(chunk_head(chunk, conv_head(head(), stream)), SIZE / 8, false), SIZE);
    }
    tokens_store(0, SECOND_SUMS_AT, SUM_STRIDE);
    tokens_store(1, 0, SUM_STRIDE);
    barrier();
    EACH_RUN {
        set_operand(OPERAND_AT, run, own[i] - matrixCompMult(powers(decayed[i]), own_sums(0, run)));
        own[i] = matrixCompMult(powers(decayed[i]), own_sums(SECOND_SUMS_AT, run));
    }
    barrier();
    mix_tokens(solver_of(chunk, head()));
    barrier();
    EACH_RUN {
        set_operand(OPERAND_AT, run, own_sums(0, run));
        set_operand(SECOND_OPERAND_AT, run, matrixCompMult(own_sums(0, run), powers(last - decayed[i])));
    }
    barrier();
    mix_tokens(solver_of(chunk, head()) + 2 * CHUNK * CHUNK);
    memory_scale(0, exp(last));
    memory_add(0, in_pool(SECOND_OPERAND_AT, OPERAND_STRIDE, false), in_memory(keys, SIZE / 8, true), CHUNK);
    barrier();
    EACH_RUN {
        own[i] += own_sums(0, run);
        UNROLL for (int j = 0; j < 8; ++j) values.at[(8 * run + j) * SIZE] = float16_t(own[i][j / 4][j % 4]);
    }
    barrier();
    memory_store(0, 0, STATE_STRIDE);
    barrier();
}

void move_history(Span span, Floats state) {
    for (int i = thread(); i < 3 * SIZE; i += THREADS) {
        const int stream = i / SIZE;
        for (int age = 0; age < 3; ++age) {
            const int token = span.rows - 3 + age;
            float value = 0;
            if (token >= 0) value = load_value(input_rows(), span.first_row + token, conv_head(head(), stream) * SIZE + i % SIZE);
            else if (span.past > 0) value = state.at[history_index(token + 3, stream, i % SIZE)];
            state.at[history_index(age, stream, i % SIZE)] = value;
        }
    }
}

void main() {
    if (block_y() >= counts.spans) return;
    const Span span = spans.at[block_y()];
    int first_chunk = 0;
    for (int i = 0; i < block_y(); ++i) first_chunk += ceil_div(spans.at[i].rows, CHUNK);
    if (first_value() == 0) move_history(span, Floats(state_of(span.slot, head())));

    // Between chunks the state is both in the sums and in the pool.
    WordQuads stored = WordQuads(state_of(span.slot, head()) + 4 * SIZE * first_value());
    for (int i = thread(); i < SLAB * SIZE / 4; i += THREADS) pool[i + (i >> 5)] = span.past > 0 ? stored.at[i] : uvec4(0);
    barrier();
    memory_load(0, 0, STATE_STRIDE);
    ROLLED for (int i = 0; i < ceil_div(span.rows, CHUNK); ++i) advance(first_chunk + i);
    for (int i = thread(); i < SLAB * SIZE / 4; i += THREADS) stored.at[i] = pool[i + (i >> 5)];
}
