// What attention's shaders share: the operation's constants, and the cache of device/kv_layout.h.

layout(constant_id = 8) const int HEAD_SIZE = 64;
layout(constant_id = 9) const int KV_HEADS = 1;
layout(constant_id = 10) const int GROUP = 1;
layout(constant_id = 11) const int KEY_TYPE = 1;
layout(constant_id = 12) const int VALUE_TYPE = 1;
layout(constant_id = 13) const int WINDOW = 0;
layout(constant_id = 14) const bool SEES_WHOLE_SPAN = false;
layout(constant_id = 15) const bool SMALL_BATCH = true;

// GGUF's type ids.
const int F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, BF16 = 30;
const int PAGE = 64;
const int HEADS = KV_HEADS * GROUP;
const int TILE_BLOCKS = PAGE * HEAD_SIZE / 32;

bool is_quantised(int type) { return type != F32 && type != F16 && type != BF16; }
bool has_five_bits(int type) { return type == Q5_0 || type == Q5_1; }
bool has_minimum(int type) { return type == Q4_1 || type == Q5_1; }

// Byte offsets of a tile's planes.
int high_bits_at(int type) { return TILE_BLOCKS * (type == F32 ? 128 : !is_quantised(type) ? 64 : type == Q8_0 ? 32 : 16); }
int scales_at(int type) { return high_bits_at(type) + (has_five_bits(type) ? 4 * TILE_BLOCKS : 0); }
int minima_at(int type) { return scales_at(type) + (is_quantised(type) ? 2 * TILE_BLOCKS : 0); }
int tile_bytes(int type) { return minima_at(type) + (has_minimum(type) ? 2 * TILE_BLOCKS : 0); }

/// The values follow.
Address key_tile(Address pages, int page, int kv_head) {
    return advanced(pages, page * KV_HEADS + kv_head, tile_bytes(KEY_TYPE) + tile_bytes(VALUE_TYPE));
}

int query_index(int shape_rows, int kv_head, int row) { return (kv_head * shape_rows + row) * GROUP; }
/// Queries lie in slabs of 16 channels, as tiles.glsl describes.
int query_slab_quads(int shape_rows) { return 2 * shape_rows * HEADS; }
int first_visible(int token) { return WINDOW > 0 ? max(token - WINDOW + 1, 0) : 0; }
int last_visible(Span span, int token) { return SEES_WHOLE_SPAN ? span.past + span.rows - 1 : token; }
