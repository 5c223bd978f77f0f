// Converts STEP channels of a tile of the cache to f16, at the start of the pool.

const int ROW_RUNS = STEP / 8;
/// The tokens, or pairs of them, that the block takes at once.
const int PASS = THREADS / ROW_RUNS;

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

/// A head of 96 is padded with zeros.
bool in_head(int run) { return HEAD_SIZE != 96 || run < 12; }

struct Source {
    int type;
    Address tile;
    int first_channel;
    int tokens;  ///< the rest read as zeros
};

uvec4 load_channels(Source source, int token, int run) {
    return load_kv_run(source.type, source.tile, token * (HEAD_SIZE / 8) + (source.first_channel >> 3) + (in_head(run) ? run : 0));
}

uvec4 or_zeros(uvec4 values, Source source, int token, int run) { return token < source.tokens && in_head(run) ? values : uvec4(0); }

/// A thread loads all its runs before the block has finished with the pool, except on the A770, which lacks the registers.
const bool LOADS_AHEAD = LANES > 8;

/// This thread's item in a pass, of `count` in all. Threads past the end repeat the last one, and write the same bytes.
int item_of(int first, int pass, int count) { return (pass + 1) * PASS <= count ? first + pass * PASS : min(first + pass * PASS, count - 1); }

void store_token(Source source, int token, int run, uvec4 values) { pool[token * TOKEN_STRIDE + run] = or_zeros(values, source, token, run); }

/// A line for each token.
void fill_by_token(Source source) {
    const int run = thread() & (ROW_RUNS - 1);
    const int first = thread() >> log2_of(ROW_RUNS);
    if (LOADS_AHEAD) {
        uvec4 runs[(PAGE + PASS - 1) / PASS];
        UNROLL for (int i = 0; i < runs.length(); ++i) runs[i] = load_channels(source, item_of(first, i, PAGE), run);
        barrier();
        UNROLL for (int i = 0; i < runs.length(); ++i) store_token(source, item_of(first, i, PAGE), run, runs[i]);
    } else {
        barrier();
        ROLLED for (int token = first; token < PAGE; token += PASS) store_token(source, token, run, load_channels(source, token, run));
    }
    barrier();
}

/// Neighbouring runs get neighbouring lines, which spreads the writes of fill_by_channel over the banks.
int line_of(int channel) { return (channel & 7) * ROW_RUNS + (channel >> 3); }

void store_pair(Source source, int pair, int run, uvec4 even, uvec4 odd) {
    store_by_channel(run * CHANNEL_STRIDE, ROW_RUNS * CHANNEL_STRIDE, pair, or_zeros(even, source, 2 * pair, run), or_zeros(odd, source, 2 * pair + 1, run));
}

/// A line for each channel. A thread takes a run of two tokens, which makes a whole word of each of its lines.
void fill_by_channel(Source source) {
    // Each 32 threads take 8 runs of 4 pairs.
    const int run = (thread() & 7) | (thread() >> 2 & (ROW_RUNS - 8));
    const int first = (thread() >> 3 & 3) | (thread() >> log2_of(ROW_RUNS) & ~3);
    if (LOADS_AHEAD) {
        uvec4 runs[(PAGE / 2 + PASS - 1) / PASS * 2];
        UNROLL for (int i = 0; i < runs.length(); ++i) runs[i] = load_channels(source, 2 * item_of(first, i / 2, PAGE / 2) + i % 2, run);
        barrier();
        UNROLL for (int i = 0; i < runs.length() / 2; ++i) store_pair(source, item_of(first, i, PAGE / 2), run, runs[2 * i], runs[2 * i + 1]);
    } else {
        barrier();
        ROLLED for (int pair = first; pair < PAGE / 2; pair += PASS) {
            store_pair(source, pair, run, load_channels(source, 2 * pair, run), load_channels(source, 2 * pair + 1, run));
        }
    }
    barrier();
}
