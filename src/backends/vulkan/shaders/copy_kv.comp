// Converts the tiles that a batch's spans see to f16, each into the same page of an op::KvCopy.
#version 460
#include "common.glsl"
#include "batch.glsl"
#include "attention.glsl"
#include "kv_run.glsl"

layout(push_constant) uniform Arguments {
    Counts counts;
    ConstSpans spans;
    ConstInts page_tables;
    Address pages;
    Address f16_pages;
    int pages_per_slot;
    int blocks;
};

const int TILE_RUNS = PAGE * HEAD_SIZE / 8;

/// Spans that share a page write the same bytes to it.
void main() {
    ROLLED for (int index = 0; index < counts.spans; ++index) {
        // lavapipe makes the loads that all lanes share once more after a loop has ended, so they must stay in range.
        const Span span = spans.at[min(index, counts.spans - 1)];
        const int last_tile = (span.past + span.rows - 1) / PAGE;
        ROLLED for (int tile = block_y(); tile <= last_tile; tile += blocks) {
            const int page = page_tables.at[span.slot * pages_per_slot + min(tile, last_tile)];
            const Address keys = key_tile(pages, page, block_x());
            WordQuads converted = WordQuads(advanced(f16_pages, page * KV_HEADS + block_x(), 2 * tile_bytes(F16)));
            ROLLED for (int run = thread(); run < TILE_RUNS; run += THREADS) {
                const uvec4 key = fetch_kv_run(KEY_TYPE, keys, run);
                const uvec4 value = fetch_kv_run(VALUE_TYPE, keys + tile_bytes(KEY_TYPE), run);
                converted.at[run] = to_f16(KEY_TYPE, key, run, true);
                converted.at[TILE_RUNS + run] = to_f16(VALUE_TYPE, value, run, true);
            }
        }
    }
}
