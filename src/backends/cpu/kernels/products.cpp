// Products of any number of rows. The weights of 32 columns are decoded into registers, and every row of the group
// then uses them, so one kernel with one order of summation serves both decoding and prompts.

#include "backends/cpu/kernels/declarations.h"

QUERN_KERNELS_BEGIN

namespace {

/// Vectors of weights that are multiplied side by side, sharing each broadcast activation.
constexpr int abreast = registers / 16;
constexpr int prefetch_distance = 2048;

/// 32 columns of `lanes` rows, from `row` of a tile.
template <class Layout>
struct Weights {
    using Format = TileFormat<Layout>;
    static constexpr blocks::Shape shape = Layout::shape;
    static constexpr int groups = 32 / shape.group_values;
    static constexpr bool signed_codes = Format::code_bits == 8 && signed_byte_codes;
    static constexpr int zero = signed_codes ? 0 : shape.code_zero;

    Bits codes[8];
    Floats scales[groups];
    Floats negated_minima[groups];

    template <int width>
    QUERN_INLINE static Bits plane(const std::byte* lines, int step) {
        const Bits line = load<Bits>(lines + step * width / 8 * line_bytes);
        return line >> (step * width % 8) & ((1U << width) - 1) * 0x01010101U;
    }

    QUERN_INLINE static Ints factor(const std::byte* block, int row, int index) {
        const int position = index * Format::factor_bits;
        const std::byte* line = block + Format::factors_at + position / 32 * line_bytes + 4 * row;
        Bits bits = load<Bits>(line) >> position % 32;
        if (position % 32 + Format::factor_bits > 32) bits |= load<Bits>(line + line_bytes) << (32 - position % 32);
        return (Ints)(bits & ((1U << Format::factor_bits) - 1));
    }

    /// `part` counts the runs of 32 columns within the block.
    QUERN_INLINE void decode(const std::byte* block, int part, int row) {
        const std::byte* lines = block + part * Format::code_bits * line_bytes + 4 * row;
        QUERN_UNROLL
        for (int step = 0; step < 8; ++step) {
            codes[step] = plane<Format::low_bits>(lines, step);
            if constexpr (Format::high_bits > 0) {
                codes[step] |= plane<Format::high_bits>(lines + Format::low_bits * line_bytes, step)
                               << Format::low_bits;
            }
            if constexpr (signed_codes) codes[step] ^= 0x80808080U;
        }
        QUERN_UNROLL
        for (int group = 0; group < groups; ++group) {
            scales[group] = load_f16(block + Format::scales_at + 2 * row);
            negated_minima[group] =
                shape.has_minimum ? load_f16(block + Format::scales_at + 2 * (tile_rows + row)) : Floats{};
            if constexpr (shape.groups() == 1) {
                negated_minima[group] = -negated_minima[group];
            } else {
                scales[group] *= to_floats(factor(block, row, part * groups + group) - shape.scale_zero);
                if (shape.has_minimum)
                    negated_minima[group] *= to_floats(factor(block, row, shape.groups() + part * groups + group));
            }
        }
    }

    QUERN_INLINE Floats add_product(Floats total, const QuantisedRun& run) const {
        Floats halves[2];
        QUERN_UNROLL
        for (int half = 0; half < 2; ++half) {
            const Ints start = Ints{} + run.negated_sums[half] * zero;
            halves[half] = to_floats(dot<Format::code_bits, 4>(start, codes + 4 * half, run.codes + 16 * half));
        }
        if constexpr (groups == 1) {
            total = fma(fma(halves[1], all(run.scales[1]), halves[0] * run.scales[0]), scales[0], total);
            if (shape.has_minimum)
                total = fma(all(run.negated_totals[0] + run.negated_totals[1]), negated_minima[0], total);
        } else {
            QUERN_UNROLL
            for (int half = 0; half < 2; ++half) {
                total = fma(halves[half] * run.scales[half], scales[half], total);
                if (shape.has_minimum) total = fma(all(run.negated_totals[half]), negated_minima[half], total);
            }
        }
        return total;
    }

    float value(int lane, int column) const {
        const auto byte = static_cast<uint8_t>(codes[column / 4][lane] >> (column % 4 * 8));
        const int code = signed_codes ? static_cast<int8_t>(byte) : byte - zero;
        const int group = column / shape.group_values;
        return scales[group][lane] * static_cast<float>(code) - negated_minima[group][lane];
    }
};

template <TensorType type>
QUERN_INLINE Floats load_floats(const std::byte* tile, int column, int row) {
    const ptrdiff_t index = ptrdiff_t{column} * tile_rows + row;
    if constexpr (type == TensorType::f32) return load(tile + 4 * index);
    return type == TensorType::f16 ? load_f16(tile + 2 * index) : load_bf16(tile + 2 * index);
}

template <TensorType type>
struct Product {
    static constexpr bool quantised = type_info(type).block_values > 1;

    /// The same sums in the same order, but they stay in registers.
    static void multiply_one(const std::byte* block, int columns, const QuantisedRun* run,
                             float* sums) requires quantised {
        using Decoder = Weights<blocks::Layout<type>>;
        constexpr int parts = Decoder::shape.values / 32;
        constexpr int part_bytes = Decoder::Format::bytes / parts;
        Floats totals[tile_rows / lanes] = {};
        for (int column = 0; column < columns; column += 32 * parts, block += Decoder::Format::bytes) {
            QUERN_PRAGMA(GCC unroll 1)
            for (int part = 0; part < parts; ++part, ++run) {
                QUERN_UNROLL
                for (int line = 0; line < part_bytes; line += 64)
                    __builtin_prefetch(block + part * part_bytes + prefetch_distance + line);
                QUERN_UNROLL
                for (int i = 0; i < tile_rows / lanes; ++i) {
                    Decoder weights;
                    weights.decode(block, part, i * lanes);
                    totals[i] = weights.add_product(totals[i], *run);
                }
            }
        }
        std::memcpy(sums, totals, sizeof totals);
    }

    static void multiply(const std::byte* tile, int columns, const RowGroup& group,
                         float* __restrict sums) requires quantised {
        if (group.rows == 1) return multiply_one(tile, columns, group.runs, sums);
        using Decoder = Weights<blocks::Layout<type>>;
        constexpr int parts = Decoder::shape.values / 32;
        constexpr int part_bytes = Decoder::Format::bytes / parts;
        const int rows = group.rows;
        for (int index = 0; index < columns / 32; ++index) {
            const std::byte* block = tile + ptrdiff_t{index / parts} * Decoder::Format::bytes;
            QUERN_UNROLL
            for (int line = 0; line < part_bytes; line += 64)
                __builtin_prefetch(tile + ptrdiff_t{index} * part_bytes + prefetch_distance + line);
            const QuantisedRun* runs = group.runs + ptrdiff_t{index} * rows;
            for (int first = 0; first < tile_rows; first += abreast * lanes) {
                Decoder weights[abreast];
                QUERN_UNROLL
                for (int i = 0; i < abreast; ++i) weights[i].decode(block, index % parts, first + i * lanes);
                for (int row = 0; row < rows; ++row) {
                    QUERN_UNROLL
                    for (int i = 0; i < abreast; ++i) {
                        float* own = sums + row * tile_rows + first + i * lanes;
                        store(own, weights[i].add_product(load(own), runs[row]));
                    }
                }
            }
        }
    }

    static void multiply(const std::byte* tile, int columns, const RowGroup& group,
                         float* __restrict sums) requires(!quantised) {
        constexpr int column_bytes = tile_rows * type_info(type).block_bytes;
        for (int column = 0; column < columns; column += 8) {
            QUERN_UNROLL
            for (int line = 0; line < 8 * column_bytes; line += 64)
                __builtin_prefetch(tile + ptrdiff_t{column} * column_bytes + prefetch_distance + line);
            for (int first = 0; first < tile_rows; first += abreast * lanes) {
                Floats weights[abreast][8];
                QUERN_UNROLL
                for (int i = 0; i < 8 * abreast; ++i)
                    weights[i / 8][i % 8] = load_floats<type>(tile, column + i % 8, first + i / 8 * lanes);
                for (int row = 0; row < group.rows; ++row) {
                    const float* values = group.values + ptrdiff_t{row} * columns + column;
                    QUERN_UNROLL
                    for (int i = 0; i < abreast; ++i) {
                        float* own = sums + row * tile_rows + first + i * lanes;
                        Floats total = weights[i][0] * values[0];
                        QUERN_UNROLL
                        for (int k = 1; k < 8; ++k) total = fma(weights[i][k], all(values[k]), total);
                        store(own, load(own) + total);
                    }
                }
            }
        }
    }

    static void decode_row(const std::byte* tile, int columns, int row, float* values) {
        if constexpr (quantised) {
            using Decoder = Weights<blocks::Layout<type>>;
            constexpr int parts = Decoder::shape.values / 32;
            for (int index = 0; index < columns / 32; ++index) {
                Decoder weights;
                weights.decode(tile + ptrdiff_t{index / parts} * Decoder::Format::bytes, index % parts,
                               row / lanes * lanes);
                for (int i = 0; i < 32; ++i) values[32 * index + i] = weights.value(row % lanes, i);
            }
        } else {
            for (int column = 0; column < columns; ++column)
                values[column] = load_floats<type>(tile, column, row / lanes * lanes)[row % lanes];
        }
    }
};

struct Functions {
    void (*multiply)(const std::byte*, int, const RowGroup&, float*);
    void (*decode_row)(const std::byte*, int, int, float*);
};

template <size_t index = 0>
Functions functions_for(TensorType type) {
    constexpr TensorType own = tensor_types[index].type;
    if constexpr (index + 1 < tensor_types.size()) {
        if (type != own) return functions_for<index + 1>(type);
    }
    return {Product<own>::multiply, Product<own>::decode_row};
}

}  // namespace

void multiply(const PackedMatrix& matrix, int32_t tile, const RowGroup& group, float* sums) {
    std::fill_n(sums, group.rows * tile_rows, 0.0F);
    functions_for(matrix.type).multiply(matrix.data + tile * matrix.tile_bytes(), matrix.columns, group, sums);
}

void decode_row(const PackedMatrix& matrix, int32_t row, float* values) {
    functions_for(matrix.type)
        .decode_row(matrix.data + row / tile_rows * matrix.tile_bytes(), matrix.columns, row % tile_rows, values);
}

QUERN_KERNELS_END
