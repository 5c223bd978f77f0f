// The decoder for formats/table_runs.h in host tiles, which that header explains. A `format` is a constant from
// table_format() in products.cpp.

const int BITS = 0, CRUMBS = 1, NIBBLES = 2, EIGHTS = 3, FOURS = 4;
const int ALL_SIGNS = 1, EVEN_SIGNS = 2, SIGN_PER_RUN = 3, SIGN_PER_WORD = 4;
const int LINEAR = 1, E8M0 = 2, E4M3 = 3;
// In words, within Tables.
const int PAIRS_AT = 8 * 4, CODEBOOKS_AT = PAIRS_AT + 8 * 256;

int table_codes(int format) { return format >> 6 & 7; }
int table_values(int format) { return format >> 9 & 7; }
int table_scales(int format) { return format >> 12 & 15; }
int table_factor(int format) { return format >> 16 & 3; }
int table_factors(int format) { return table_factor(format) == 0 ? 0 : 1 + (format >> 18 & 1); }
int table_factor_bits(int format) { return 1 + (format >> 19 & 7); }
vec2 step_and_base(int format) {
    const int line = format >> 22 & 3;
    return line == 0 ? vec2(1, -32) : vec2(2, 1) / (line == 1 ? 1 : line == 2 ? 4 : 8);
}
int table_signs(int format) { return format >> 24 & 7; }
int high_bits(int format) { return format >> 27 & 3; }
/// The codebooks lie in the order of their indices' widths: IQ2's, IQ3's, and then IQ1's.
int codebook(int format) {
    return high_bits(format) == 3 ? 2560 : (256 << high_bits(format)) + (table_codes(format) == FOURS ? 1536 : -256);
}

bool has_sign_line(int format) { return table_signs(format) == ALL_SIGNS || table_signs(format) == EVEN_SIGNS; }
int table_indices(int format) { return table_codes(format) == EIGHTS ? 4 : table_codes(format) == FOURS ? 8 : 0; }
int table_lines(int format) {
    return table_indices(format) == 0 ? 1 << table_codes(format) : table_indices(format) / 4 + int(has_sign_line(format));
}
// A run's extra bits are its factors, its indices' high bits, and its signs.
int extra_highs_at(int format) { return table_factors(format) * table_factor_bits(format); }
int extra_signs_at(int format) { return extra_highs_at(format) + table_indices(format) * high_bits(format); }
int extra_bits(int format) {
    const int signs = table_signs(format);
    return extra_signs_at(format) + (signs == SIGN_PER_RUN ? 1 : signs == SIGN_PER_WORD ? 4 : signs == EVEN_SIGNS ? -4 : 0);
}
/// The most units that they touch.
int extra_units(int format) {
    const int bits = extra_bits(format);
    return bits == 0 ? 0 : (bits & (bits - 1)) == 0 ? 1 : bits < 16 ? 2 : 3;
}

FetchedRun fetch_table_run(Address matrix, int format, int columns, int row, int run) {
    const int lines = table_lines(format);
    const int unit_count = table_scales(format) + extra_bits(format) / 2;
    const int bytes = 1024 * lines + 64 * unit_count;
    const Address block = advanced(matrix, (row >> 5) * ceil_div(columns, 256) + (run >> 3), bytes + (table_factor(format) == E4M3 ? 32 : 0));
    const Address units = block + uint(1024 * lines);
    const int part = run & 7;
    FetchedRun stored;
    UNROLL for (int i = 0; i < 4; ++i) stored.lines[i] = i < lines ? load_line_at(block + uint(128 * lines * part), i, row) : uvec4(0);
    UNROLL for (int i = 0; i < 3; ++i) {
        if (i >= extra_units(format)) continue;
        stored.extras[i] = load_unit_at(units, min(table_scales(format) + (part * extra_bits(format) >> 4) + i, unit_count - 1), row);
    }
    if (table_scales(format) > 0) stored.scales[0] = load_unit_at(units, part * table_scales(format) >> 3, row);
    if (table_factor(format) == E4M3) stored.tensor_scale = ConstFloats(block).at[bytes / 4];
    return stored;
}

WeightRun decode_table_run(FetchedRun stored, Address tables, int format, int run) {
    const int codes = table_codes(format);
    const int signs = table_signs(format);
    const bool sign_line = has_sign_line(format);
    const int indices = table_indices(format);
    const int highs_at = extra_highs_at(format);
    const int signs_at = extra_signs_at(format);
    const uvec4 lines[8] = stored.lines;
    uvec4 extra = uvec4(0);
    UNROLL for (int i = 0; i < 3; ++i) {
        if (i >= extra_units(format)) continue;
        const uvec2 pairs = stored.extras[i];
        const uvec4 unit = uvec4(pairs.x & 0xffffu, pairs.x >> 16, pairs.y & 0xffffu, pairs.y >> 16);
        const int shift = (run & 7) * extra_bits(format) & 15;
        extra |= i == 0 ? unit >> shift : unit << (16 * i - 1 - shift) << 1;
    }
    uvec4 sign_bits = lines[table_lines(format) - 1];
    if (signs == EVEN_SIGNS) {
        extra = extra << 4 | sign_bits >> 28;
        sign_bits &= 0x0fffffffu;
        uvec4 parity = sign_bits ^ sign_bits << 16;
        parity ^= parity << 8;
        sign_bits |= (parity ^ parity << 4) & 0xf0000000u;
    }

    WeightRun result;
    ConstWords entries = ConstWords(tables + 4 * uint(CODEBOOKS_AT + codebook(format)));
    UNROLL for (int which = 0; which < 4; ++which) {
        uvec4 word = codes == BITS ? lines[0] >> which & 0x11111111u
                   : codes == CRUMBS ? lines[which / 2] >> which % 2 * 2 & 0x33333333u
                   : codes == NIBBLES ? lines[which] : uvec4(0);
        UNROLL for (int k = 0; k < 2; ++k) {
            if (k >= indices / 4) continue;
            const int i = which * (indices / 4) + k;
            const uvec4 highs = extra >> highs_at + i * high_bits(format) & (1u << high_bits(format)) - 1;
            const uvec4 index = lines[i / 4] >> i % 4 * 8 & 0xffu | highs << 8;
            word |= uvec4(entries.at[index.x], entries.at[index.y], entries.at[index.z], entries.at[index.w]) << 4 * k;
        }
        if (sign_line) word |= sign_bits << 3 - which & 0x88888888u;
        if (signs >= SIGN_PER_RUN) word |= (extra >> signs_at + (signs == SIGN_PER_WORD ? which : 0) & 1u) * 0x88888888u;
        if (codes == BITS || codes == CRUMBS) {
            const int doubled = int(codes == BITS);
            result.codes[2 * which] = (word & 0x03030303u) << doubled;
            result.codes[2 * which + 1] = (word >> 4 & 0x03030303u) << doubled;
            continue;
        }
        ConstWords values = ConstWords(tables + 4 * uint(PAIRS_AT + 256 * table_values(format)));
        UNROLL for (int j = 0; j < 4; ++j) {
            const uint front = values.at[word[j] & 0xffu] | values.at[word[j] >> 8 & 0xffu] << 8;
            const uint back = values.at[word[j] >> 16 & 0xffu] | values.at[word[j] >> 24] << 8;
            result.codes[2 * which][j] = front & 0xffffu | back << 16;
            result.codes[2 * which + 1][j] = front >> 16 | back & 0xffff0000u;
        }
    }

    const vec4 whole = table_scales(format) > 0 ? widen_f16(stored.scales[0]) : vec4(1);
    UNROLL for (int group = 0; group < 2; ++group) {
        const uvec4 factor = extra >> group * table_factor_bits(format) & (1u << table_factor_bits(format)) - 1;
        vec4 scale = whole;
        if (table_factor(format) == LINEAR) scale *= vec4(factor) * step_and_base(format).x + step_and_base(format).y;
        if (table_factor(format) == E8M0) scale = 0.5 * uintBitsToFloat(factor << 23);
        if (table_factor(format) == E4M3) {
            const vec4 value = mix(uintBitsToFloat((factor << 20) + (120u << 23)), vec4(factor) / 512, lessThan(factor, uvec4(8)));
            scale = value * (0.5 * stored.tensor_scale);
        }
        result.scales[group] = scale;
        result.minima[group] = vec4(0);
    }
    return result;
}
