// The decoder for device/host_tiles.h. It takes a run of 32 columns of four neighbouring rows. A `format` is a constant
// from weight_format() in products.cpp, so the driver compiles one type's path.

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

WeightRun load_weights(Address matrix, Address tables, int format, int columns, int row, int run) {
    if (is_table(format)) return load_table_weights(matrix, tables, format, columns, row, run);
    // In quads, of which a line has eight.
    const int scales_at = parts(format) * code_bits(format) * 8;
    const int factors_at = scales_at + kinds(format) * 4;
    const int run_bits = groups(format) * factor_bits(format);
    const int block_quads = factors_at + kinds(format) * parts(format) * run_bits / 4;
    const int part = run & (parts(format) - 1);
    const int index = (row >> 5) * (columns / 32 / parts(format)) + (run >> findLSB(parts(format)));
    const Address block = advanced(matrix, index, 16 * block_quads);
    const int quad = row >> 2 & 7;

    uvec4 lines[8];
    ConstWordQuads own = ConstWordQuads(block + 16 * uint(part * code_bits(format) * 8 + quad));
    UNROLL for (int i = 0; i < 8; ++i) lines[i] = i < code_bits(format) ? own.at[8 * i] : uvec4(0);
    WeightRun result;
    UNROLL for (int kind = 0; kind < 2; ++kind) {
        vec4 factors[2] = {vec4(0), vec4(0)};
        if (kind < kinds(format)) {
            factors[1] = factors[0] = widen_f16(ConstWordPairs(block).at[2 * scales_at + 8 * kind + quad]);
        }
        if (kind < kinds(format) && run_bits > 0) {
            const int position = (kind * parts(format) + part) * run_bits;
            uvec4 bits = ConstWordQuads(block).at[factors_at + (position >> 5) * 8 + quad] >> (position & 31);
            if ((run_bits & (run_bits - 1)) != 0) {
                const int last = position + run_bits - 1;
                bits |= ConstWordQuads(block).at[factors_at + (last >> 5) * 8 + quad] << 1 << (31 - (position & 31));
            }
            UNROLL for (int group = 0; group < 2; ++group) {
                const uvec4 field = bits >> group * factor_bits(format) & ((1u << factor_bits(format)) - 1);
                precise const vec4 whole = uintBitsToFloat(field | 0x4b000000u) - (8388608.0 + (kind == 0 ? scale_zero(format) : 0));
                factors[group] *= kind == 0 ? whole : -whole;
            }
        }
        if (kind == 0) result.scales = factors; else result.minima = factors;
    }
    const int low = 1 << findMSB(code_bits(format));
    UNROLL for (int step = 0; step < 8; ++step) {
        result.codes[step] = plane(lines, low, 0, step);
        if (code_bits(format) > low) result.codes[step] |= plane(lines, code_bits(format) - low, low, step);
        if (low == 8) result.codes[step] ^= 0x80808080u;
    }
    return result;
}

/// One column of four rows of a float matrix.
vec4 load_column(Address matrix, int format, int columns, int row, int column) {
    const Address tile = advanced(matrix, row >> 5, columns * (float_kind(format) == F32 ? 128 : 64));
    const int index = 8 * column + (row >> 2 & 7);
    if (float_kind(format) == F32) return ConstFloatQuads(tile).at[index];
    const uvec2 pairs = ConstWordPairs(tile).at[index];
    return float_kind(format) == F16 ? widen_f16(pairs) : widen_bf16(pairs);
}
