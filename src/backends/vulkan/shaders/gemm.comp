// The GEMM of backends/gpu/packed_gemm.h. For each step of the depth, a block decodes its weights into shared memory as
// f16, beside the input's rows, and multiplies the two. Meanwhile the next step is on its way into registers.
#version 460
#define ONE_ROW
#include "common.glsl"
#include "batch.glsl"
#include "weights.glsl"
#include "half_weights.glsl"

layout(constant_id = 8) const int ROWS = 128;
layout(constant_id = 9) const int ROW_TEAMS = 2;
layout(constant_id = 10) const int STEP = 32;
layout(constant_id = 11) const int STAGES = 1;
layout(constant_id = 12) const int POOL_QUADS = 1;
layout(constant_id = 13) const int DEPTH = 32;
layout(constant_id = 14) const int RESULT_STRIDE = 0;
layout(constant_id = 15) const bool GROUPED = false;
// Of each matrix. An absent one has the first one's format.
layout(constant_id = 16) const int FORMAT_0 = 0;
layout(constant_id = 17) const int FORMAT_1 = 0;
layout(constant_id = 18) const int FORMAT_2 = 0;
layout(constant_id = 19) const int FORMAT_3 = 0;

layout(push_constant) uniform Arguments {
    Address matrices[4];
    Address tables;
    Address inputs;
    ConstFloats row_scales;
    Address body_sums;
    Address tail_sums;
    Address rows_table;  ///< the batch's counts, or the expert blocks of a grouped product
    int ends[4];         ///< where each matrix's channels end in the output
    int start;           ///< where the first one's begin
    int most_rows;
    int body_split_columns;
    int tail_split_columns;
    int body_blocks;
    int tail_channel;
    int first_expert;
    int experts;
};

const int CHANNELS = 128;

#include "tiles.glsl"
#define BLOCK(name) product_##name
#define BLOCK_ROWS ROWS
#define BLOCK_COLUMNS CHANNELS
#define BLOCK_ROW_TEAMS ROW_TEAMS
#define BLOCK_COUNT 1
#include "block.glsl"

const int STEP_QUADS = STEP / 8;
const int STEP_RUNS = STEP / 32;
const int STRIDE = STEP_QUADS + 1;
const int WEIGHTS_AT = ROWS * STRIDE;
const int STAGE_QUADS = (ROWS + CHANNELS) * STRIDE;
/// The rows that the block copies at once.
const int PASS_ROWS = THREADS / STEP_QUADS;
const int PASSES = (ROWS + PASS_ROWS - 1) / PASS_ROWS;
/// Each thread decodes this many runs of one channel in a step, or else only the first threads decode one.
const int THREAD_RUNS = (CHANNELS * STEP_RUNS + THREADS - 1) / THREADS;
const int RUNS = DEPTH / 32;
/// Whether loads have registers to wait in. Intel's narrow subgroups have none to spare, but many of them to run meanwhile.
const bool HAS_ROOM = LANES == 32;

/// What this block multiplies.
struct Job {
    Address matrix;
    int format;
    int first_weight_row;
    int channels;
    int first_result;
    int first_row;
    int rows;
    int split;
    bool in_tail;
};
Job job;

// In each step a thread brings some runs of one channel, and one quad of every PASS_ROWS-th row of the input. Past the
// depth's end, the last weights meet zeros.
FetchedRun fetched[THREAD_RUNS];
uvec4 waiting[PASSES];

int thread_channel() { return thread() & (CHANNELS - 1); }
int thread_weight_row() { return job.first_weight_row + min(thread_channel(), job.channels - 1); }
int thread_run(int i) { return thread() / CHANNELS * THREAD_RUNS + i; }
int run_within(int run) { return DEPTH % STEP == 0 ? run : min(run, RUNS - 1); }
int thread_line(int pass) { return pass * PASS_ROWS + (thread() >> log2_of(STEP_QUADS)); }
int thread_quad() { return thread() & (STEP_QUADS - 1); }

void fetch_weights(int format, int first_run) {
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
        const int run = run_within(first_run + min(thread_run(i), STEP_RUNS - 1));
        if (float_kind(format) == 0) fetched[i] = fetch_run(job.matrix, format, DEPTH, thread_weight_row(), run);
    }
}

void store_weights(int format, int first_run, int stage) {
    UNROLL for (int i = 0; i < THREAD_RUNS; ++i) {
        const int run = run_within(first_run + thread_run(i));
        const int place = stage + WEIGHTS_AT + thread_channel() * STRIDE + 4 * thread_run(i);
        if (float_kind(format) == 0) {
            const WeightRun weights = decode_run(fetched[i], tables, format, run);
            UNROLL for (int j = 0; j < 4; ++j) pool[place + j] = to_halves(fetched[i], weights, format, j);
        } else if (HAS_ROOM) {
            UNROLL for (int j = 0; j < 4; ++j) pool[place + j] = load_halves(job.matrix, format, DEPTH, thread_weight_row(), 32 * run + 8 * j);
        } else {
            // The shift gives 0. It keeps the row's address from being computed before the main loop, and held throughout.
            ROLLED for (int j = 0; j < 4; ++j) pool[place + j] = load_halves(job.matrix, format, DEPTH, thread_weight_row() + (run >> 30), 32 * run + 8 * j);
        }
    }
}

/// Runs `statement` with the job's format as the constant `format`. Matrices of one format share their code.
#define WITH_FORMAT(statement) \
    if (FORMAT_1 != FORMAT_0 && job.format == FORMAT_1) { const int format = FORMAT_1; statement; } \
    else if (FORMAT_2 != FORMAT_0 && FORMAT_2 != FORMAT_1 && job.format == FORMAT_2) { const int format = FORMAT_2; statement; } \
    else if (FORMAT_3 != FORMAT_0 && FORMAT_3 != FORMAT_1 && FORMAT_3 != FORMAT_2 && job.format == FORMAT_3) { const int format = FORMAT_3; statement; } \
    else { const int format = FORMAT_0; statement; }

void fetch_inputs(int first_run) {
    ConstWordQuads rows = ConstWordQuads(advanced(inputs, job.first_row, 2 * DEPTH));
    const int quad = 4 * run_within(first_run + (thread_quad() >> 2)) + (thread_quad() & 3);
    UNROLL for (int i = 0; i < PASSES; ++i) waiting[i] = rows.at[min(thread_line(i), job.rows - 1) * 4 * RUNS + quad];
}

void store_inputs(int first_run, int stage) {
    const bool present = DEPTH % STEP == 0 || first_run + (thread_quad() >> 2) < RUNS;
    UNROLL for (int i = 0; i < PASSES; ++i) {
        if (PASS_ROWS <= ROWS || thread_line(i) < ROWS) pool[stage + thread_line(i) * STRIDE + thread_quad()] = present ? waiting[i] : uvec4(0);
    }
}

bool decodes_weights() { return THREADS <= CHANNELS * STEP_RUNS || thread_run(0) < STEP_RUNS; }
int split_runs() { return (job.in_tail ? tail_split_columns : body_split_columns) / 32; }
int first_run_of_job() { return job.split * split_runs(); }
int end_run_of_job() { return min(first_run_of_job() + split_runs(), RUNS); }

/// Returns the next step's stage.
int multiply_step(int stage) {
    barrier();
    product_add(0, in_pool(stage, STRIDE, false), in_pool(stage + WEIGHTS_AT, STRIDE, false), STEP);
    if (STAGES == 1) barrier();
    return STAGES == 1 ? 0 : STAGE_QUADS - stage;
}

// Mesa inlines every call before it folds constants. One function for both loops would nest WITH_FORMAT, and take it
// several times as long to compile.
void accumulate_fetching_ahead(int format) {
    const int first = first_run_of_job();
    const int end = end_run_of_job();
    fetch_weights(format, first);
    fetch_inputs(first);
    ROLLED for (int run = first, stage = 0; run < end; run += STEP_RUNS) {
        store_inputs(run, stage);
        if (decodes_weights()) store_weights(format, run, stage);
        // The last step is fetched twice, since a branch here would keep the driver from scheduling across it.
        const int next = run + STEP_RUNS < end ? run + STEP_RUNS : run;
        fetch_weights(format, next);
        fetch_inputs(next);
        stage = multiply_step(stage);
    }
}

/// All in one branch of WITH_FORMAT: weights that waited between two would keep their registers in every format's.
void bring_step(int format, int run, int stage) {
    fetch_weights(format, run);
    fetch_inputs(run);
    store_inputs(run, stage);
    if (decodes_weights()) store_weights(format, run, stage);
}

void accumulate_any_format() {
    const int end = end_run_of_job();
    ROLLED for (int run = first_run_of_job(), stage = 0; run < end; run += STEP_RUNS) {
        WITH_FORMAT(bring_step(format, run, stage))
        stage = multiply_step(stage);
    }
}

void store_results() {
    const int stride = CHANNELS / 4 + 1;
    const int skipped = job.in_tail ? tail_channel : 0;
    const Address sums = (job.in_tail ? tail_sums : body_sums) + 2 * uint(job.first_result - skipped);
    ROLLED for (int band = 0; band < product_BANDS && band * product_BAND < job.rows; ++band) {
        barrier();
        // Mesa would not unroll the outer loop, and sums that are indexed at run time leave the registers.
        UNROLL for (int band_index = 0; band_index < product_BANDS; ++band_index) {
            if (band_index == band) product_store_band(0, band_index, 0, stride);
        }
        barrier();
        ROLLED for (int i = thread(); i < product_BAND * CHANNELS / 8; i += THREADS) {
            const int line = i >> log2_of(CHANNELS / 8);
            const int channel = 8 * (i & (CHANNELS / 8 - 1));
            if (band * product_BAND + line >= job.rows || channel >= job.channels) continue;
            const int row = job.first_row + band * product_BAND + line;
            const uvec4 values = narrow_bf16(pool_run(line * stride + channel / 4) * row_scales.at[row]);
            const Address place = advanced(sums, job.split * most_rows + row, 2 * (RESULT_STRIDE - skipped)) + 2 * uint(channel);
            if ((job.first_result & 7) == 0 && channel + 8 <= job.channels) {
                WordQuads(place).at[0] = values;
                continue;
            }
            UNROLL for (int j = 0; j < 8; ++j) {
                if (channel + j < job.channels) Shorts(place).at[j] = uint16_t(values[j / 2] >> j % 2 * 16 & 0xffffu);
            }
        }
    }
}

/// Takes matrix `index` if the block, counted from that matrix's first, is not one of an earlier matrix.
void consider(int index, int format, int expert, inout int block) {
    const int first = index == 0 ? start : ends[max(index - 1, 0)];
    const int channels = ends[index] - first;
    if (block >= 0) {
        job.matrix = matrices[index];
        job.format = format;
        job.first_weight_row = expert * channels + block * CHANNELS;
        job.channels = min(channels - block * CHANNELS, CHANNELS);
        job.first_result = first + block * CHANNELS;
    }
    block -= ceil_div(channels, CHANNELS);
}

void main() {
    int expert = 0;
    int block = block_x();
    if (GROUPED) {
        ConstInts expert_block = ConstInts(advanced(rows_table, block_y(), 12));
        expert = expert_block.at[0] - first_expert;
        job.first_row = expert_block.at[1];
        job.rows = expert >= 0 && expert < experts ? expert_block.at[2] : 0;
        job.split = 0;
        job.in_tail = false;
    } else {
        const int body_jobs = body_blocks * ceil_div(DEPTH, body_split_columns);
        job.in_tail = block_y() >= body_jobs;
        const int blocks = job.in_tail ? (int(gl_NumWorkGroups.y) - body_jobs) / ceil_div(DEPTH, tail_split_columns) : body_blocks;
        const int in_range = block_y() - (job.in_tail ? body_jobs : 0);
        job.split = in_range / blocks;
        block = in_range % blocks + (job.in_tail ? body_blocks : 0);
        job.first_row = (block_z() * int(gl_NumWorkGroups.x) + block_x()) * ROWS;
        job.rows = min(Counts(rows_table).rows - job.first_row, ROWS);
    }
    if (job.rows <= 0) return;
    consider(0, FORMAT_0, expert, block);
    consider(1, FORMAT_1, expert, block);
    consider(2, FORMAT_2, expert, block);
    consider(3, FORMAT_3, expert, block);

    // A loop for each format runs faster, but Intel's compiler then keeps a second copy of the sums.
    product_clear(0);
    if (HAS_ROOM) { WITH_FORMAT(accumulate_fetching_ahead(format)) } else accumulate_any_format();
    store_results();
}
