#pragma once

#include "backends/gpu/kernels/table_run.h"
#include "device/host_tiles.h"

/// Decoders for the layout of device/host_tiles.h. Each takes a run of 32 columns of `count` neighbouring rows, which
/// is one load for each of its lines.
namespace quern::gpu {

/// A run's bits as they were loaded, in a form that all types share. Fetching waits for nothing, so a kernel can fetch
/// one run while it uses another.
template <int count>
struct FetchedRun {
    Words<count> lines[9] = {};  ///< the codes, and then the one or two lines with each kind of factor
    FetchedUnits<count> units;   ///< the first extra holds the minima of a type that has them
};

/// Four columns, each an unsigned field in one byte of `word`. The bytes' other bits are garbage.
struct CodeFields {
    uint32_t word;
    int width;
    int shift;
    uint32_t zero;  ///< the field of a weight of zero
};

/// Eight columns, from any of the quantised decoders below.
template <class Run>
QUERN_DEVICE Floats<8> weights_of(const Run& run, int row, int first) {
    const int group = first * Run::groups / 32;
    Floats<8> values;
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) {
        const int code = static_cast<int8_t>(run.codes(row, (first + i) / 4) >> (i % 4 * 8)) - Run::zero;
        values.at[i] = math::fma(run.scale(row, group), static_cast<float>(code), run.minimum(row, group));
    }
    return values;
}

/// Block `index` of the tile that has `row`. Indices are unsigned here, since dividing those takes one instruction.
QUERN_DEVICE const std::byte* block_of(const PackedMatrix& matrix, unsigned row, unsigned tile_blocks, unsigned index,
                                       unsigned bytes) {
    return matrix.data + uint64_t{row / host_tiles::tile_rows} * (tile_blocks * bytes) + index * bytes;
}

template <TensorType type, int count>
class QuantisedTileRun {
    using Layout = blocks::Layout<type>;
    using Format = host_tiles::TileFormat<Layout>;
    static constexpr int line_bytes = host_tiles::line_bytes;
    static constexpr int parts = Layout::shape.values / 32;
    static constexpr bool two_levels = Format::factor_bits > 0;
    static constexpr int run_bits = 32 / Layout::shape.group_values * Format::factor_bits;
    static constexpr bool factors_straddle = (run_bits & (run_bits - 1)) != 0;

public:
    static constexpr int groups = 32 / Layout::shape.group_values;
    static constexpr bool has_minimum = Layout::shape.has_minimum;
    static constexpr int zero = Format::code_bits == 8 ? 0 : Layout::shape.code_zero;

    QUERN_DEVICE static void fetch(const PackedMatrix& matrix, unsigned row, unsigned run, FetchedRun<count>& stored) {
        const std::byte* block = block_of(matrix, row, matrix.columns / (32U * parts), run / parts, Format::bytes);
        row %= host_tiles::tile_rows;
        const auto line = [&](int offset, unsigned index) {
            return &view<Words<count>>(block + offset + (index * line_bytes + 4 * row));
        };
        QUERN_UNROLL
        for (int i = 0; i < Format::code_bits; ++i)
            stored.lines[i] = load_once(line(i * line_bytes, run % parts * Format::code_bits));
        QUERN_UNROLL
        for (int kind = 0; kind < Format::kinds; ++kind) {
            (kind == 0 ? stored.units.scales : stored.units.extras[0]) =
                load_halves<count>(block + Format::scales_at + 2 * kind * host_tiles::tile_rows, row);
            const unsigned position = factor_position(kind, run);
            if constexpr (two_levels) stored.lines[factor_line(kind)] = *line(Format::factors_at, position / 32);
            if constexpr (factors_straddle)
                stored.lines[factor_line(kind) + 1] = *line(Format::factors_at, (position + run_bits - 1) / 32);
        }
    }

    QUERN_DEVICE QuantisedTileRun(const PackedMatrix& /*matrix*/, const FetchedRun<count>& stored, int row, int run)
        : stored_(stored), row_(row), run_(run) {}

    /// Four columns as signed bytes. A weight is scale * (code - zero) + minimum.
    QUERN_DEVICE uint32_t codes(int row, int step) const {
        uint32_t bytes = plane<Format::low_bits, 0>(row, step);
        if constexpr (Format::high_bits > 0) bytes |= plane<Format::high_bits, Format::low_bits>(row, step);
        return Format::code_bits == 8 ? bytes ^ 0x80808080U : bytes;
    }

    /// The same columns. Codes of one plane stay where they are in their line.
    QUERN_DEVICE CodeFields fields(int row, int step) const {
        constexpr int bits = Format::code_bits;
        if constexpr (Format::high_bits > 0) return {codes(row, step), 8, 0, zero};
        return {stored_.lines[step * bits / 8].at[row], bits, step * bits % 8, bits == 8 ? 128 : zero};
    }

    QUERN_DEVICE float scale(int row, int group) const { return factor(0, row, group, Layout::shape.scale_zero); }

    QUERN_DEVICE float minimum(int row, int group) const {
        if constexpr (has_minimum) return two_levels ? -factor(1, row, group, 0) : factor(1, row, group, 0);
        return 0;
    }

    QUERN_DEVICE Floats<8> weights(int row, int first) const { return weights_of(*this, row, first); }

private:
    /// The plane of `width` bits that follows `below` others, in its place.
    template <int width, int below>
    QUERN_DEVICE uint32_t plane(int row, int step) const {
        const uint32_t line = stored_.lines[below + step * width / 8].at[row];
        const int shift = step * width % 8 - below;
        return (shift >= 0 ? line >> shift : line << -shift) & (((1U << width) - 1) << below) * 0x01010101U;
    }

    /// Where a run's factors of one kind start in each row's string of bits.
    static constexpr unsigned factor_position(int kind, unsigned run) {
        return (kind * parts + run % parts) * run_bits;
    }
    static constexpr int factor_line(int kind) { return two_levels ? Format::code_bits + 2 * kind : 0; }

    QUERN_DEVICE float factor(int kind, int row, int group, int offset) const {
        const auto& halves = kind == 0 ? stored_.units.scales : stored_.units.extras[0];
        const float whole = half_to_float(half_of_row<count>(halves, row_, row));
        if constexpr (!two_levels) return whole;
        const unsigned shift = factor_position(kind, run_) % 32;
        uint32_t bits = stored_.lines[factor_line(kind)].at[row] >> shift;
        // Joined as one 64-bit value, the two lines would be loaded together, which keeps them in scratch on Radeons.
        if constexpr (factors_straddle) bits |= stored_.lines[factor_line(kind) + 1].at[row] << 1 << (31 - shift);
        bits >>= group * Format::factor_bits;
        return whole * (as_float(and_or(bits, (1U << Format::factor_bits) - 1, 0x4b000000U)) -
                        (0x1p23F + static_cast<float>(offset)));
    }

    FetchedRun<count> stored_;
    int row_;
    int run_;
};

template <TensorType family, int count>
class TableTileRun {
public:
    static constexpr int groups = family == any_crumbs ? 1 : 2;
    static constexpr bool has_minimum = false;
    static constexpr int zero = family == any_crumbs ? 1 : 0;

    QUERN_DEVICE static void fetch(const PackedMatrix& matrix, int row, int run, FetchedRun<count>& stored) {
        with_table_type<family>(matrix.type,
                                [&](auto tag) { fetch_as<decltype(tag)::type>(matrix, row, run, stored); });
    }

    QUERN_DEVICE TableTileRun(const PackedMatrix& matrix, const FetchedRun<count>& stored, int row, int run) {
        decode(matrix, row, run, [&](auto /*tag*/) -> const FetchedRun<count>& { return stored; });
    }

    /// Fetches and decodes in one branch for each type. Between two, every type's bits would need registers at once.
    QUERN_DEVICE TableTileRun(const PackedMatrix& matrix, int row, int run) {
        decode(matrix, row, run, [&](auto tag) {
            FetchedRun<count> stored;
            fetch_as<decltype(tag)::type>(matrix, row, run, stored);
            return stored;
        });
    }

    QUERN_DEVICE uint32_t codes(int row, int step) const {
        const uint32_t word = words_[row][step / 2];
        const uint32_t nibbles = word >> (step % 2 * 4);
        if constexpr (family == any_crumbs) {
            return nibbles & 0x03030303U;
        } else if constexpr (permutes_by_any_order) {
            // Four nibbles are looked up as they lie, which gives two columns of each of the word's two steps.
            const auto look_up = [&](int first_bit) {
                const uint32_t order = (word & 0x77777777U) >> first_bit;
                return permute_bytes(permute_bytes(values_.at[0], values_.at[1], order),
                                     permute_bytes(values_.at[2], values_.at[3], order),
                                     and_or(word >> 1, 0x44444444U, 0x32103210U) >> first_bit);
            };
            return permute_bytes(look_up(0), look_up(16), step % 2 == 0 ? 0x6420 : 0x7531);
        } else if constexpr (shuffles_bytes) {
            return shuffle_bytes(shuffle_bytes(values_.at[0], values_.at[1], nibbles & 0x07070707U),
                                 shuffle_bytes(values_.at[2], values_.at[3], nibbles & 0x07070707U),
                                 and_or(nibbles >> 1, 0x04040404U, 0x03020100U));
        } else {
            const uint32_t front = pairs_[word & 0xff] | pairs_[word >> 8 & 0xff] << 8;
            const uint32_t back = pairs_[word >> 16 & 0xff] | pairs_[word >> 24] << 8;
            return step % 2 == 0 ? (front & 0xffffU) | back << 16 : front >> 16 | (back & 0xffff0000U);
        }
    }

    QUERN_DEVICE CodeFields fields(int row, int step) const {
        if constexpr (family == any_crumbs) return {words_[row][step / 2], 2, step % 2 * 4, zero};
        return {codes(row, step) ^ 0x80808080U, 8, 0, 128};
    }

    QUERN_DEVICE float scale(int row, int group) const { return scales_[row][group]; }
    QUERN_DEVICE float minimum(int /*row*/, int /*group*/) const { return 0; }
    QUERN_DEVICE Floats<8> weights(int row, int first) const { return weights_of(*this, row, first); }

private:
    static constexpr int rows = host_tiles::tile_rows;

    template <TensorType type>
    QUERN_DEVICE static void fetch_as(const PackedMatrix& matrix, unsigned row, unsigned run,
                                      FetchedRun<count>& stored) {
        constexpr tables::Format format = tables::format_of(type);
        const std::byte* block = block_of(matrix, row, matrix.panels(), run / 8, format.block_bytes(rows));
        const std::byte* lines = block + 4 * (run % 8 * format.lines() * rows + row % rows);
        QUERN_UNROLL
        for (int i = 0; i < format.lines(); ++i) stored.lines[i] = load_once(&view<Words<count>>(lines + 4 * rows * i));
        RunUnits<type, count, rows>::fetch(block, row % rows, run % 8, stored.units);
    }

    template <class Bits>
    QUERN_DEVICE void decode(const PackedMatrix& matrix, int row, int run, Bits bits_of) {
        int set = 0;
        with_table_type<family>(matrix.type, [&](auto tag) {
            constexpr tables::Format format = tables::format_of(decltype(tag)::type);
            const FetchedRun<count>& stored = bits_of(tag);
            const RunUnits<decltype(tag)::type, count, rows> units(stored.units, row, run & 7);
            const auto& lines = stored.lines;
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) {
                units.expand(i, {{lines[0].at[i], lines[1].at[i], lines[2].at[i], lines[3].at[i]}}, matrix.tables,
                             words_[i], scales_[i]);
            }
            set = static_cast<int>(format.values);
        });
        values_ = view<Words<4>>(matrix.tables->values[set]);
        pairs_ = matrix.tables->pairs[set];
    }

    uint32_t words_[count][4];
    float scales_[count][2];
    Words<4> values_;
    const uint32_t* pairs_;
};

/// Too large for registers, so each column is read when it is wanted.
template <TensorType type, int count>
class FloatTileRun {
    static constexpr int value_bytes = type == TensorType::f32 ? 4 : 2;

public:
    QUERN_DEVICE static void fetch(const PackedMatrix& /*matrix*/, int /*row*/, int /*run*/,
                                   FetchedRun<count>& /*stored*/) {}

    QUERN_DEVICE FloatTileRun(const PackedMatrix& matrix, const FetchedRun<count>& /*stored*/, int row, int run) {
        constexpr int rows = host_tiles::tile_rows;
        first_ = matrix.data + ((int64_t{row / rows} * matrix.columns + 32 * run) * rows + row % rows) * value_bytes;
    }

    QUERN_DEVICE Floats<count> column(int index) const {
        const std::byte* stored = first_ + index * host_tiles::tile_rows * value_bytes;
        if constexpr (type == TensorType::f32) return view<Floats<count>>(stored);
        Words<(count + 1) / 2> pairs;
        if constexpr (count == 1) {
            pairs.at[0] = view<uint16_t>(stored);
        } else {
            pairs = view<Words<count / 2>>(stored);
        }
        Floats<count> values;
        QUERN_UNROLL
        for (int i = 0; i < count; ++i) {
            const uint32_t bits = pairs.at[i / 2] >> (i % 2 * 16);
            values.at[i] = type == TensorType::f16 ? half_to_float(bits) : low_bf16(bits);
        }
        return values;
    }

    QUERN_DEVICE Floats<8> weights(int row, int first) const {
        Floats<8> values;
        QUERN_UNROLL
        for (int i = 0; i < 8; ++i) values.at[i] = column(first + i).at[row];
        return values;
    }

private:
    const std::byte* first_;
};

template <TensorType type, int count>
using TileRun = std::conditional_t<
    is_float_type(type), FloatTileRun<type, count>,
    std::conditional_t<is_table_type(type), TableTileRun<type, count>, QuantisedTileRun<type, count>>>;

template <TensorType type, int count>
QUERN_DEVICE TileRun<type, count> load_run(const PackedMatrix& matrix, int row, int run) {
    if constexpr (is_table_type(type)) {
        return {matrix, row, run};
    } else {
        FetchedRun<count> stored;
        TileRun<type, count>::fetch(matrix, row, run, stored);
        return {matrix, stored, row, run};
    }
}

std::vector<Launch> tile_matvec(const Matvec& product, const DeviceTraits& traits);
Launch tile_gemm(const PackedGemm& product, const DeviceTraits& traits);
Launch tile_int8_weights(const Int8WeightArgs& args, const DeviceTraits& traits);

}  // namespace quern::gpu
