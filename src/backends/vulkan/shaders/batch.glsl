// The tables of device/batch.h, and the activations of backends/gpu/operands.h.

struct Span {
    int first_row;
    int rows;
    int past;
    int slot;
    int held_back;
};

struct Row {
    int token;
    int span;
    int position[3];
};

layout(buffer_reference, std430, buffer_reference_align = 4) restrict readonly buffer Counts {
    int rows;
    int spans;
    int outputs;
};
ARRAY(Spans, Span, 4)
ARRAY(Rows, Row, 4)

/// op::Choice.
struct Choice {
    int expert;
    float weight;
};
ARRAY(Choices, Choice, 4)

/// Cuts each span's rows, at `units_per_row` each, into slices of `size` units, and finds slice `index`. Returns its
/// first unit within its span, or -1 if there is no such slice.
int find_span_slice(Counts counts, ConstSpans spans, int index, int units_per_row, int size, out Span span) {
    // Where many requests decode together, no span has a second slice, and a search would outlast a block's work.
    if ((counts.rows - counts.spans + 1) * units_per_row <= size) {
        span = spans.at[min(index, counts.spans - 1)];
        return index < counts.spans ? 0 : -1;
    }
    for (int i = 0; i < counts.spans; ++i) {
        span = spans.at[i];
        const int slices = ceil_div(span.rows * units_per_row, size);
        if (index < slices) return index * size;
        index -= slices;
    }
    return -1;
}

/// op::TokenRing::tokens.
const int RING_TOKENS = 64;
/// Whether a row is among its span's last, for which a ring has room.
bool enters_ring(Span span, int row) { return row >= span.first_row + span.rows - RING_TOKENS; }

/// The output of a product.
struct OutputRows {
    Address values;
    int stride;
    bool small_batch;
};

Address row_of(OutputRows rows, int row) { return advanced(rows.values, row, rows.stride * (rows.small_batch ? 4 : 2)); }

float load_value(OutputRows rows, int row, int column) {
    if (rows.small_batch) return ConstFloats(row_of(rows, row)).at[column];
    return uintBitsToFloat(ConstWords(row_of(rows, row)).at[column >> 1] >> (column & 1) * 16 << 16);
}

Run load_values(OutputRows rows, int row, int column) {
    if (rows.small_batch) return load_run(row_of(rows, row), column);
    return widen_bf16(ConstWordQuads(row_of(rows, row)).at[column >> 3]);
}

/// The input of a product. A small batch has runs, of three quads each: two of codes, and one of scales and totals.
struct InputRows {
    Address values;
    Address runs;
    int width;
};

uint pack_bytes(vec4 codes) {
    const uvec4 bytes = floatBitsToUint(codes + 12582912.0) & 0xffu;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

/// Pairs of lanes call this, for neighbouring columns.
void store_values(InputRows rows, int row, int column, Run values) {
    WordQuads(advanced(rows.values, row, 2 * rows.width)).at[column >> 3] = narrow_bf16(values);
    if (rows.runs == 0) return;
    const float largest = max_threads(largest_magnitude(values), 2);
    const float inverse = largest > 1e-30 ? 127 / largest : 0;
    const Run codes = Run(roundEven(values[0] * inverse), roundEven(values[1] * inverse));
    const float sum = sum_threads(dot(codes[0] + codes[1], vec4(1)), 2);
    const Address run = advanced(rows.runs, row * (rows.width >> 5) + (column >> 5), 48);
    WordPairs(run).at[column >> 3 & 3] = uvec2(pack_bytes(codes[0]), pack_bytes(codes[1]));
    Floats(run).at[8 + (column >> 4 & 1) + (column >> 3 & 1) * 2] = largest * (1.0 / 127) * ((column & 8) == 0 ? 1 : sum);
}

/// What finishes a half-done norm. A whole team calls it.
float norm_factor(Address squares, int row, int width, float epsilon) {
    float sum = 0;
    for (int i = lane(); i < width / 32; i += LANES) {
        const vec2 pair = ConstFloatPairs(squares).at[row * (width / 32) + i];
        sum += pair.x + pair.y;
    }
    return inversesqrt(sum_team(sum) / width + epsilon);
}
