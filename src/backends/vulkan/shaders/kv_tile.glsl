// Converts STEP channels of a tile of the cache to f16, at the start of the pool.

#include "kv_run.glsl"

const int ROW_RUNS = STEP / 8;
/// The tokens, or pairs of them, that the block takes at once.
const int PASS = THREADS / ROW_RUNS;

/// A head of 96 is padded with zeros.
bool in_head(int run) { return HEAD_SIZE != 96 || run < 12; }

/// Whether a thread fetches its runs of the next part while the block multiplies this one. Intel's narrow subgroups
/// have no registers for that, and the A770 none even to fetch them all before it converts any. Nor has
/// Battlemage with a selection, where each run has a page of its own.
const bool FETCHES_AHEAD = LANES == 32;
const bool FETCHES_TOGETHER = LANES > (SELECTED > 0 ? 16 : 8);

// The pool gets a line for each token, or for values with VALUES_BY_CHANNEL a line for each channel. A thread then takes
// a run of two tokens, which makes a whole word of each of its lines, and each 32 threads take 8 runs of 4 pairs.
bool takes_pairs(bool is_value) { return is_value && VALUES_BY_CHANNEL; }
int passes(bool is_value) { return ((takes_pairs(is_value) ? PAGE / 2 : PAGE) + PASS - 1) / PASS; }
int thread_run(bool is_value) { return takes_pairs(is_value) ? (thread() & 7) | (thread() >> 2 & (ROW_RUNS - 8)) : thread() & (ROW_RUNS - 1); }

/// This thread's token in a pass, or the first of its pair. Threads past the end repeat the last, and write the same bytes.
int thread_token(bool is_value, int pass) {
    const int line = thread() >> log2_of(ROW_RUNS);
    if (!takes_pairs(is_value)) return PAGE % PASS == 0 ? line + pass * PASS : min(line + pass * PASS, PAGE - 1);
    const int pair = ((thread() >> 3 & 3) | (line & ~3)) + pass * PASS;
    return 2 * (PAGE / 2 % PASS == 0 ? pair : min(pair, PAGE / 2 - 1));
}

const int MOST_FETCHED = (PAGE / 2 + PASS - 1) / PASS * 2;
uvec4 fetched[MOST_FETCHED];

/// Into `fetched` from `slot`. `keys` is what the shader's find_tile gave.
void fetch_pass(Address keys, bool is_value, int step, int pass, int slot) {
    const int run = thread_run(is_value);
    int token = thread_token(is_value, pass);
    keys = locate(keys, token);
    const int first = token * (HEAD_SIZE / 8) + step * ROW_RUNS + (in_head(run) ? run : 0);
    const Address tile = is_value ? keys + tile_bytes(KEY_TYPE) : keys;
    const int type = is_value ? VALUE_TYPE : KEY_TYPE;
    fetched[takes_pairs(is_value) ? 2 * slot : slot] = fetch_kv_run(type, tile, first);
    if (takes_pairs(is_value)) fetched[2 * slot + 1] = fetch_kv_run(type, tile, first + HEAD_SIZE / 8);
}

/// Neighbouring runs get neighbouring lines, which spreads the writes of pairs over the banks.
int line_of(int channel) { return (channel & 7) * ROW_RUNS + (channel >> 3); }

/// Tokens from `tokens` on become zeros.
void store_pass(bool is_value, int pass, int slot, int tokens) {
    const int type = is_value ? VALUE_TYPE : KEY_TYPE;
    const int run = thread_run(is_value);
    const int token = thread_token(is_value, pass);
    if (takes_pairs(is_value)) {
        const uvec4 even = to_f16(type, fetched[2 * slot], run, token < tokens && in_head(run));
        const uvec4 odd = to_f16(type, fetched[2 * slot + 1], run, token + 1 < tokens && in_head(run));
        store_by_channel(run * CHANNEL_STRIDE, ROW_RUNS * CHANNEL_STRIDE, token >> 1, even, odd);
    } else {
        pool[token * TOKEN_STRIDE + run] = to_f16(type, fetched[slot], run, token < tokens && in_head(run));
    }
}

void fetch_part(Address keys, bool is_value, int step) {
    UNROLL for (int pass = 0; pass < MOST_FETCHED; ++pass) {
        if (pass < passes(is_value)) fetch_pass(keys, is_value, step, pass, pass);
    }
}

/// Waits until the block has finished with the pool, and converts a part into it. With FETCHES_AHEAD, that part has been
/// fetched.
void fill(Address keys, bool is_value, int step, int tokens) {
    if (FETCHES_TOGETHER && !FETCHES_AHEAD) fetch_part(keys, is_value, step);
    barrier();
    if (FETCHES_TOGETHER) {
        UNROLL for (int pass = 0; pass < MOST_FETCHED; ++pass) {
            if (pass < passes(is_value)) store_pass(is_value, pass, pass, tokens);
        }
    } else {
        ROLLED for (int pass = 0; pass < passes(is_value); ++pass) {
            fetch_pass(keys, is_value, step, pass, 0);
            store_pass(is_value, pass, 0, tokens);
        }
    }
}
