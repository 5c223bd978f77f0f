// Reads the cache's tiles in runs of 8 channels, numbered through the whole tile.

ARRAY(Shorts, uint16_t, 2)

/// A run's 16-bit values, or else its codes, high bits, scale and minimum. Fetching waits for nothing.
uvec4 fetch_kv_run(int type, Address tile, int run) {
    if (type == F32) return narrow_f16(load_run(tile, 8 * run));
    if (!is_quantised(type)) return ConstWordQuads(tile).at[run];
    uvec4 words = uvec4(0);
    if (type == Q8_0) words.xy = ConstWordPairs(tile).at[run]; else words.x = ConstWords(tile).at[run];
    if (has_five_bits(type)) words.y = ConstWords(tile + high_bits_at(type)).at[run >> 2];
    words.z = uint(ConstShorts(tile + scales_at(type)).at[run >> 2]);
    if (has_minimum(type)) words.w = uint(ConstShorts(tile + minima_at(type)).at[run >> 2]);
    return words;
}

/// A run that is not `present` gives zeros.
uvec4 to_f16(int type, uvec4 words, int run, bool present) {
    if (!is_quantised(type)) return !present ? uvec4(0) : type == BF16 ? narrow_f16(widen_bf16(words)) : words;
    uvec4 codes;
    if (type == Q8_0) {
        codes = (words.xxyy ^ 0x80808080u) >> uvec4(0, 16, 0, 16);
        codes = (codes & 0xffu) | (codes << 8 & 0xff0000u);
    } else {
        codes = words.xxxx >> uvec4(0, 4, 8, 12) & 0x000f000fu;
    }
    if (has_five_bits(type)) codes |= uvec4(words.y >> (run & 3) * 4) << uvec4(4, 3, 2, 1) & 0x00100010u;
    // A code in the mantissa of the f16 1024 is added to it, which is far cheaper than a conversion.
    const float16_t zero = float16_t(1024 + (type == Q8_0 ? 128 : has_minimum(type) ? 0 : has_five_bits(type) ? 16 : 8));
    const f16vec2 scale = unpackFloat2x16(present ? words.z : 0).xx;
    const f16vec2 minimum = unpackFloat2x16(present ? words.w : 0).xx;
    UNROLL for (int i = 0; i < 4; ++i) {
        precise const f16vec2 code = unpackFloat2x16(codes[i] | 0x64006400u) - zero;
        codes[i] = packFloat2x16(has_minimum(type) ? fma(code, scale, minimum) : code * scale);
    }
    return codes;
}
