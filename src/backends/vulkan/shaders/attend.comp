// Flash attention straight from the cache. A block takes some queries of one KV head and the key tiles of one split. It
// converts each tile to f16 in shared memory, where all those queries use it. Scores are in units of log 2.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "attention.glsl"

layout(constant_id = 16) const int QUERIES = 16;
layout(constant_id = 17) const float SCALE = 1;
layout(constant_id = 18) const float SOFT_CAP = 0;

layout(push_constant) uniform Arguments {
    Counts counts;
    ConstSpans spans;
    ConstInts page_tables;
    Address pages;
    Address queries;
    Address partials;
    FloatPairs weights;
    int shape_rows;
    int pages_per_slot;
    int splits;
    /// A span's last block sees the most keys, so blocks count down from this one.
    int last_block;
};

/// The channels of a tile that are in shared memory at once. A head of 96 is padded with zeros.
const int STEP = HEAD_SIZE == 64 ? 64 : 128;
const int STEPS = (HEAD_SIZE + STEP - 1) / STEP;

// The scores take the place of the tile.
const int TILE_STRIDE = STEP / 8 + 1;
const int SCORE_STRIDE = PAGE / 4 + 1;
const int WEIGHT_STRIDE = PAGE / 8 + 1;
const int WEIGHTS_AT = PAGE * SCORE_STRIDE;
const int FACTORS_AT = WEIGHTS_AT + QUERIES * WEIGHT_STRIDE;
const int POOL_QUADS = FACTORS_AT + QUERIES * 4;

#include "tiles.glsl"
#define BLOCK(name) scores_##name
#define BLOCK_ROWS QUERIES
#define BLOCK_COLUMNS PAGE
#define BLOCK_ROW_TEAMS (TEAMS / 4)
#define BLOCK_COUNT 1
#include "block.glsl"
#define BLOCK(name) outputs_##name
#define BLOCK_ROWS QUERIES
#define BLOCK_COLUMNS STEP
#define BLOCK_ROW_TEAMS (TEAMS / 4)
#define BLOCK_COUNT STEPS
#include "block.glsl"

const int QUERY_LANES = THREADS / QUERIES;
const int OWN_RUNS = PAGE / 8 / QUERY_LANES;
/// Finite, so that a query that has seen no key yet gives no NaN.
const float NO_SCORE = -1e30;

uvec4 load_kv_run(int type, Address tile, int run) {
    if (type == F32) return narrow_f16(load_run(tile, 8 * run));
    if (type == F16) return ConstWordQuads(tile).at[run];
    if (type == BF16) return narrow_f16(widen_bf16(ConstWordQuads(tile).at[run]));
    uvec4 codes;
    if (type == Q8_0) {
        const uvec2 bytes = ConstWordPairs(tile).at[run] ^ 0x80808080u;
        codes = bytes.xxyy >> uvec4(0, 16, 0, 16);
        codes = (codes & 0xffu) | (codes << 8 & 0xff0000u);
    } else {
        codes = uvec4(ConstWords(tile).at[run]) >> uvec4(0, 4, 8, 12) & 0x000f000fu;
    }
    if (has_five_bits(type)) {
        const uint high_bits = ConstWords(tile + high_bits_at(type)).at[run >> 2] >> (run & 3) * 4;
        codes |= uvec4(high_bits) << uvec4(4, 3, 2, 1) & 0x00100010u;
    }
    // A code in the mantissa of the f16 1024 is added to it, which is far cheaper than a conversion.
    const float16_t zero = float16_t(1024 + (type == Q8_0 ? 128 : has_minimum(type) ? 0 : has_five_bits(type) ? 16 : 8));
    const f16vec2 scale = f16vec2(ConstHalves(tile + scales_at(type)).at[run >> 2]);
    f16vec2 minimum = f16vec2(0);
    if (has_minimum(type)) minimum = f16vec2(ConstHalves(tile + minima_at(type)).at[run >> 2]);
    UNROLL for (int i = 0; i < 4; ++i) {
        precise const f16vec2 code = unpackFloat2x16(codes[i] | 0x64006400u) - zero;
        codes[i] = packFloat2x16(has_minimum(type) ? fma(code, scale, minimum) : code * scale);
    }
    return codes;
}

/// Tokens from `tokens` on read as zeros.
void fill(int type, Address tile, int first_channel, int tokens) {
    const int row_runs = STEP / 8;
    const int own_run = thread() & (row_runs - 1);
    const int own_token = thread() >> findLSB(row_runs);
    const bool in_head = HEAD_SIZE != 96 || own_run < 12;
    const int first_run = own_token * (HEAD_SIZE / 8) + first_channel / 8 + (in_head ? own_run : 0);
    uvec4 runs[PAGE * row_runs / THREADS];
    UNROLL for (int i = 0; i < runs.length(); ++i) runs[i] = load_kv_run(type, tile, first_run + i * (THREADS / row_runs) * (HEAD_SIZE / 8));
    barrier();
    UNROLL for (int i = 0; i < runs.length(); ++i) {
        const int token = own_token + i * (THREADS / row_runs);
        pool[token * TILE_STRIDE + own_run] = token < tokens && in_head ? runs[i] : uvec4(0);
    }
    barrier();
}

float largest = NO_SCORE;
float weight_sum = 0;  ///< of this thread's keys

/// Turns the scores into weights, and leaves what the outputs so far must be multiplied by. The query sees the tile's
/// keys from `visible.x` to `visible.y`.
void advance_softmax(int query, ivec2 visible) {
    const int own = thread() & (QUERY_LANES - 1);
    vec4 scores[2 * OWN_RUNS];
    float best = largest;
    UNROLL for (int i = 0; i < 2 * OWN_RUNS; ++i) {
        const int quad = 2 * (i / 2 * QUERY_LANES + own) + i % 2;
        scores[i] = uintBitsToFloat(pool[query * SCORE_STRIDE + quad]) * SCALE;
        if (SOFT_CAP > 0) scores[i] = SOFT_CAP * (2 * sigmoid(scores[i] * (2 / SOFT_CAP)) - 1);
        const ivec4 keys = 4 * quad + ivec4(0, 1, 2, 3);
        const bvec4 seen = greaterThanEqual((keys - visible.x) | (visible.y - keys), ivec4(0));
        scores[i] = mix(vec4(2 * NO_SCORE), scores[i] * LOG2_E, seen);
        best = max(best, largest_of(scores[i]));
    }
    best = max_threads(best, QUERY_LANES);
    const float factor = best > largest ? exp2(largest - best) : 1;
    largest = best;
    weight_sum *= factor;
    UNROLL for (int i = 0; i < OWN_RUNS; ++i) {
        const Run powers = Run(exp2(scores[2 * i] - best), exp2(scores[2 * i + 1] - best));
        weight_sum += dot(powers[0] + powers[1], vec4(1));
        pool[WEIGHTS_AT + query * WEIGHT_STRIDE + i * QUERY_LANES + own] = narrow_f16(powers);
    }
    for (int i = own; i < 4; i += QUERY_LANES) pool[FACTORS_AT + 4 * query + i] = floatBitsToUint(vec4(factor));
}

void main() {
    const int kv_head = block_x();
    const int split = block_y();
    Span span;
    const int first = find_piece(counts, spans, last_block - block_z(), GROUP, QUERIES, span);
    if (first < 0) return;
    const int count = min(QUERIES, span.rows * GROUP - first);
    const int last_token = last_visible(span, span.past + (first + count - 1) / GROUP);
    const int earliest = first_visible(span.past + first / GROUP) / PAGE;
    const int first_tile = earliest + (split + splits - earliest % splits) % splits;
    if (first_tile * PAGE > last_token) return;

    const int first_query = query_index(shape_rows, kv_head, span.first_row) + first;
    const int query = thread() >> findLSB(QUERY_LANES);
    const int token = span.past + (first + min(query, count - 1)) / GROUP;
    UNROLL for (int step = 0; step < STEPS; ++step) outputs_clear(step);
    int page = page_tables.at[span.slot * pages_per_slot + first_tile];
    ROLLED for (int tile = first_tile; tile * PAGE <= last_token; tile += splits) {
        const Address keys = key_tile(pages, page, kv_head);
        page = page_tables.at[span.slot * pages_per_slot + min(tile + splits, last_token / PAGE)];
        const int tokens = last_token + 1 - tile * PAGE;
        scores_clear(0);
        ROLLED for (int step = 0; step < STEPS; ++step) {
            fill(KEY_TYPE, keys, step * STEP, tokens);
            const Address own_queries = advanced(queries, first_query, 2 * HEAD_SIZE) + 2 * STEP * step;
            scores_add(0, in_memory(own_queries, HEAD_SIZE / 8, false), in_pool(0, TILE_STRIDE, false), min(STEP, HEAD_SIZE));
        }
        barrier();
        scores_store(0, 0, SCORE_STRIDE);
        barrier();
        advance_softmax(query, ivec2(first_visible(token), last_visible(span, token)) - tile * PAGE);
        UNROLL for (int step = 0; step < STEPS; ++step) {
            fill(VALUE_TYPE, keys + tile_bytes(KEY_TYPE), step * STEP, tokens);
            outputs_scale_rows(step, FACTORS_AT);
            outputs_add(step, in_pool(WEIGHTS_AT, WEIGHT_STRIDE, false), in_pool(0, TILE_STRIDE, true), PAGE);
        }
    }

    weight_sum = sum_threads(weight_sum, QUERY_LANES);
    if (query < count && (thread() & (QUERY_LANES - 1)) == 0) weights.at[(first_query + query) * splits + split] = vec2(largest, weight_sum);
    const int row_quads = STEP / 4;
    UNROLL for (int i = 0; i < STEPS * outputs_BANDS; ++i) {
        barrier();
        outputs_store_band(i / outputs_BANDS, i % outputs_BANDS, 0, row_quads + 1);
        barrier();
        ROLLED for (int j = thread(); j < outputs_BAND * row_quads; j += THREADS) {
            const int line = j >> findLSB(row_quads);
            const int own = i % outputs_BANDS * outputs_BAND + line;
            const int quad = i / outputs_BANDS * row_quads + (j & (row_quads - 1));
            if (own >= count || 4 * quad >= HEAD_SIZE) continue;
            WordQuads(advanced(partials, (first_query + own) * splits + split, 4 * HEAD_SIZE)).at[quad] = pool[j + line];
        }
    }
}
