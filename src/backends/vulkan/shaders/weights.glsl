// The decoder for device/host_tiles.h. It takes a run of 32 columns of four neighbouring rows, one in each component of
// its vectors. Where ONE_ROW is defined, it takes any one row, in x, and the driver drops the other components. A `format`
// is a constant from weight_format() in products.cpp, so the driver compiles one type's path.

const int F32 = 1, F16 = 2, BF16 = 3;

int float_kind(int format) { return format & 3; }
int code_bits(int format) { return format >> 2 & 15; }
/// Of a quantised type. Its other fields are then those of tables.glsl.
bool is_table(int format) { return code_bits(format) == 0; }
int factor_bits(int format) { return format >> 6 & 15; }
/// Runs in a block.
int parts(int format) { return format >> 10 & 15; }
/// In a run.
int groups(int format) { return is_table(format) ? 1 + (format >> 18 & 1) : format >> 14 & 3; }
/// 2 if there are minima beside the scales.
int kinds(int format) { return is_table(format) ? 1 : format >> 16 & 3; }
int code_zero(int format) { return is_table(format) ? int((format >> 6 & 7) < 2) : format >> 18 & 63; }
int scale_zero(int format) { return format >> 24 & 255; }

/// Whether a code is a signed byte, rather than a few unsigned bits.
bool has_signed_codes(int format) { return is_table(format) ? code_zero(format) == 0 : code_bits(format) == 8; }

ARRAY(Shorts, uint16_t, 2)

// A line has a word for each of a tile's 32 rows, and a unit 16 bits for each.
#ifdef ONE_ROW
uvec4 load_line_at(Address lines, int index, int row) { return uvec4(ConstWords(lines + 4 * uint(row & 31)).at[32 * index]); }
uvec2 load_unit_at(Address units, int index, int row) { return uvec2(uint(ConstShorts(units + 2 * uint(row & 31)).at[32 * index])); }
#else
uvec4 load_line_at(Address lines, int index, int row) { return ConstWordQuads(lines + 4 * uint(row & 28)).at[8 * index]; }
uvec2 load_unit_at(Address units, int index, int row) { return ConstWordPairs(units + 2 * uint(row & 28)).at[8 * index]; }
#endif

/// A run's bits as they were loaded. Fetching waits for nothing, so a shader can fetch one run while it uses another.
struct FetchedRun {
    uvec4 lines[8];
    uvec2 scales[2];   ///< f16; the second holds the minima
    uvec4 factors[4];  ///< the one or two words that hold the run's factors of each of those
    uvec2 extras[3];   ///< of a table type
    float tensor_scale;
};

/// A weight is scale * (code - code_zero) + minimum. Each vector has the four rows.
struct WeightRun {
    uvec4 codes[8];  ///< four columns each, as signed bytes
    vec4 scales[2];
    vec4 minima[2];
};

/// The plane of `width` bits that follows `below` others, in its place.
uvec4 plane(uvec4 lines[8], int width, int below, int step) {
    const uvec4 line = lines[below + step * width / 8];
    const int shift = (step * width & 7) - below;
    return (shift >= 0 ? line >> shift : line << -shift) & (((1u << width) - 1) << below) * 0x01010101u;
}

#include "tables.glsl"

/// Where the run's factors of a kind start in each row's string of bits.
int factor_position(int format, int kind, int run) {
    return (kind * parts(format) + (run & (parts(format) - 1))) * groups(format) * factor_bits(format);
}

FetchedRun fetch_run(Address matrix, int format, int columns, int row, int run) {
    if (is_table(format)) return fetch_table_run(matrix, format, columns, row, run);
    const int run_bits = groups(format) * factor_bits(format);
    const int scales_at = parts(format) * code_bits(format) * 128;
    const int factors_at = scales_at + kinds(format) * 64;
    const int index = (row >> 5) * (columns / 32 / parts(format)) + (run >> log2_of(parts(format)));
    const Address block = advanced(matrix, index, factors_at + kinds(format) * parts(format) * run_bits * 4);
    const Address lines = block + uint((run & (parts(format) - 1)) * code_bits(format) * 128);
    FetchedRun stored;
    UNROLL for (int i = 0; i < 8; ++i) stored.lines[i] = i < code_bits(format) ? load_line_at(lines, i, row) : uvec4(0);
    UNROLL for (int kind = 0; kind < 2; ++kind) {
        if (kind >= kinds(format)) continue;
        stored.scales[kind] = load_unit_at(block + uint(scales_at), kind, row);
        const int position = factor_position(format, kind, run);
        if (run_bits > 0) stored.factors[2 * kind] = load_line_at(block + uint(factors_at), position >> 5, row);
        if ((run_bits & (run_bits - 1)) != 0) stored.factors[2 * kind + 1] = load_line_at(block + uint(factors_at), (position + run_bits - 1) >> 5, row);
    }
    return stored;
}

WeightRun decode_run(FetchedRun stored, Address tables, int format, int run) {
    if (is_table(format)) return decode_table_run(stored, tables, format, run);
    const int run_bits = groups(format) * factor_bits(format);
    WeightRun result;
    UNROLL for (int kind = 0; kind < 2; ++kind) {
        vec4 factors[2] = {vec4(0), vec4(0)};
        if (kind < kinds(format)) factors[1] = factors[0] = widen_f16(stored.scales[kind]);
        if (kind < kinds(format) && run_bits > 0) {
            const int shift = factor_position(format, kind, run) & 31;
            uvec4 bits = stored.factors[2 * kind] >> shift;
            if ((run_bits & (run_bits - 1)) != 0) bits |= stored.factors[2 * kind + 1] << 1 << (31 - shift);
            UNROLL for (int group = 0; group < 2; ++group) {
                const uvec4 field = bits >> group * factor_bits(format) & ((1u << factor_bits(format)) - 1);
                precise const vec4 whole = uintBitsToFloat(field | 0x4b000000u) - (8388608.0 + (kind == 0 ? scale_zero(format) : 0));
                factors[group] *= kind == 0 ? whole : -whole;
            }
        }
        if (kind == 0) result.scales = factors; else result.minima = factors;
    }
    const int low = code_bits(format) == 8 ? 8 : code_bits(format) >= 4 ? 4 : 2;
    UNROLL for (int step = 0; step < 8; ++step) {
        result.codes[step] = plane(stored.lines, low, 0, step);
        if (code_bits(format) > low) result.codes[step] |= plane(stored.lines, code_bits(format) - low, low, step);
        if (low == 8) result.codes[step] ^= 0x80808080u;
    }
    return result;
}

/// One column of a float matrix.
vec4 load_column(Address matrix, int format, int columns, int row, int column) {
    const Address tile = advanced(matrix, row >> 5, columns * (float_kind(format) == F32 ? 128 : 64));
    if (float_kind(format) == F32) return uintBitsToFloat(load_line_at(tile, column, row));
    const uvec2 pairs = load_unit_at(tile, column, row);
    return float_kind(format) == F16 ? widen_f16(pairs) : widen_bf16(pairs);
}
