#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/tensor_type.h"

/// The IQ, FP4 and ternary types, in one form that the host and all kernels decode alike.
///
/// A run is 32 weights. Its bits are sorted into a few words, its lines, and a few more, its extra. They expand to four
/// words of nibbles, each for 8 columns: column c lies at bit 8 (c % 4) + 4 (c / 4). A weight is the value that its
/// nibble selects from the type's 16, times the scale of its half of the run.
namespace quern::tables {

enum class Codes : uint8_t {
    bits,     ///< word w is bit w of each nibble of the line
    crumbs,   ///< word w is two bits of each nibble of line w / 2; a weight is its code - 1
    nibbles,  ///< the lines are the words
    eights,   ///< each byte of line 0, with its high bits, names a word in the codebook
    fours,    ///< lines 0 and 1 name half a word each
};

/// What gives bit 3 of each nibble from a codebook.
enum class Signs : uint8_t {
    absent,
    all,       ///< the last line, laid out like Codes::bits
    even,      ///< the same, but each eighth sign makes the count even, and its place holds 4 more bits of the extra
    per_run,   ///< one bit of the extra
    per_word,  ///< four
};

enum class Factor : uint8_t {
    none,
    linear,  ///< step * factor + base
    e8m0,    ///< 2^(factor - 128)
    e4m3,    ///< half its value as an 8-bit float, times the tensor's own scale
};

enum class Values : uint8_t { iq4, fp4, iq3_s, iq3_xxs, iq2, iq1, binary, ternary, count };

inline constexpr int8_t value_table[static_cast<int>(Values::count)][16]{
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
    {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
    {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43},
    {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7},
    {-1, 1},
    {-1, 0, 1, 2}};

/// From its lowest bit, the extra holds the factors, the indices' high bits, and the signs.
struct Format {
    Codes codes = Codes::nibbles;
    Values values = Values::iq4;
    int scales = 1;  ///< f16 scales for 256 columns
    Factor factor = Factor::none;
    int factors = 0;  ///< for a run
    int factor_bits = 0;
    float step = 0;
    float base = 0;
    Signs signs = Signs::absent;
    int high_bits = 0;  ///< for each index
    int codebook = 0;   ///< its first entry

    constexpr int indices() const { return codes == Codes::eights ? 4 : codes == Codes::fours ? 8 : 0; }
    constexpr int lines() const {
        if (indices() == 0) return codes == Codes::bits ? 1 : codes == Codes::crumbs ? 2 : 4;
        return indices() / 4 + (signs == Signs::all || signs == Signs::even ? 1 : 0);
    }
    constexpr int highs_at() const { return factors * factor_bits; }
    constexpr int signs_at() const { return highs_at() + indices() * high_bits; }
    /// Those that are stored apart from the lines.
    constexpr int extra_bits() const {
        return signs_at() + (signs == Signs::per_run    ? 1
                             : signs == Signs::per_word ? 4
                             : signs == Signs::even     ? -4
                                                        : 0);
    }

    // A back end keeps 256 columns of a row as the lines of 8 runs, and as units of 16 bits: the scales, and then the
    // runs' extras as one string.
    constexpr int units() const { return scales + extra_bits() / 2; }
    constexpr int row_bytes() const { return 32 * lines() + 2 * units(); }
    /// The most units that one extra touches.
    constexpr int extra_units() const {
        return extra_bits() == 0 ? 0 : 16 % extra_bits() == 0 ? 1 : extra_bits() < 16 ? 2 : 3;
    }
    /// Unit `index` of those. Past the string's end it is any other.
    constexpr int extra_unit(int run, int index) const {
        const int unit = scales + run * extra_bits() / 16 + index;
        return index == 0 || unit < units() ? unit : units() - 1;
    }
    /// Of `rows` such rows. The tensor's own scale follows them as an f32, in a sector of its own.
    constexpr int block_bytes(int rows) const { return rows * row_bytes() + (factor == Factor::e4m3 ? 32 : 0); }
};

/// TQ1_0 is widened to TQ2_0, since digits of base 3 take longer to decode than a fifth more bytes take to read.
constexpr Format format_of(TensorType type) {
    using enum Codes;
    using enum Factor;
    using enum Signs;
    // clang-format off
    switch (type) {
        case TensorType::iq4_nl: return {nibbles, Values::iq4, 8};
        case TensorType::iq4_xs: return {nibbles, Values::iq4, 1, linear, 1, 6, 1, -32};
        case TensorType::mxfp4: return {nibbles, Values::fp4, 0, e8m0, 1, 8};
        case TensorType::nvfp4: return {nibbles, Values::fp4, 0, e4m3, 2, 8};
        case TensorType::iq2_xxs: return {eights, Values::iq2, 1, linear, 1, 4, 0.25F, 0.125F, even, 0, 0};
        case TensorType::iq2_xs: return {eights, Values::iq2, 1, linear, 2, 4, 0.25F, 0.125F, even, 1, 256};
        case TensorType::iq2_s: return {eights, Values::iq2, 1, linear, 2, 4, 0.25F, 0.125F, all, 2, 768};
        case TensorType::iq3_xxs: return {fours, Values::iq3_xxs, 1, linear, 1, 4, 0.5F, 0.25F, even, 0, 1792};
        case TensorType::iq3_s: return {fours, Values::iq3_s, 1, linear, 1, 4, 2, 1, all, 1, 2048};
        case TensorType::iq1_s: return {eights, Values::iq1, 1, linear, 1, 3, 0.25F, 0.125F, per_run, 3, 2560};
        case TensorType::iq1_m: return {eights, Values::iq1, 1, linear, 2, 3, 0.25F, 0.125F, per_word, 3, 2560};
        case TensorType::q1_0: return {bits, Values::binary, 2};
        case TensorType::q2_0: return {crumbs, Values::ternary, 4};
        case TensorType::pq2_0: return {crumbs, Values::ternary, 2};
        case TensorType::tq1_0: case TensorType::tq2_0:
        // These are no table types. They are listed so that a new type does not compile without its case.
        case TensorType::f32: case TensorType::f16: case TensorType::bf16: case TensorType::q4_0:
        case TensorType::q4_1: case TensorType::q5_0: case TensorType::q5_1: case TensorType::q8_0:
        case TensorType::q2_k: case TensorType::q3_k: case TensorType::q4_k: case TensorType::q5_k:
        case TensorType::q6_k: break;
    }
    // clang-format on
    return {crumbs, Values::ternary, 1};
}

/// Plain bytes, of which a device keeps a copy.
struct Tables {
    static constexpr int value_sets = static_cast<int>(Values::count);

    alignas(16) int8_t values[value_sets][16];
    /// For those who cannot shuffle bytes: the values of a byte's two nibbles, at bits 0 and 16.
    uint32_t pairs[value_sets][256];
    uint32_t codebooks[4608];
};

extern const Tables shared_tables;

/// `Word` is a uint32_t, or a vector of them for several rows. The steps are apart so that each caller can read
/// memory in its own way, and take references since a vector may be wider than this header's instruction set.
template <class Word>
struct Run {
    Word lines[4];
    Word extra;  ///< there may be garbage above its bits
    Word scale;

    /// The units are those of Format::extra_unit.
    [[gnu::always_inline]] constexpr void set_extra(const Format& format, int run, const Word (&units)[3]) {
        const int shift = run * format.extra_bits() % 16;
        extra = (format.extra_units() > 1 ? units[0] | units[1] << 16 : units[0]) >> shift;
        if (format.extra_units() > 2) extra |= units[2] << (31 - shift) << 1;
    }

    /// First of the steps.
    [[gnu::always_inline]] constexpr void complete(const Format& format) {
        if (format.signs != Signs::even) return;
        Word& signs = lines[format.lines() - 1];
        extra = extra << 4 | signs >> 28;
        signs &= 0x0fffffffU;
        Word parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs |= (parity ^ parity << 4) & 0xf0000000U;
    }

    [[gnu::always_inline]] constexpr void index(const Format& format, int which, Word& result) const {
        result = lines[which / 4] >> (which % 4 * 8) & 0xffU;
        if (format.high_bits == 0) return;
        const int from = format.highs_at() + which * format.high_bits;
        result |= (from >= 8 ? extra >> (from - 8) : extra << (8 - from)) & ((1U << format.high_bits) - 1) << 8;
    }

    /// `entries` are what the indices name.
    [[gnu::always_inline]] constexpr void word(const Format& format, int which, const Word* entries,
                                               Word& result) const {
        if (format.codes == Codes::bits) result = lines[0] >> which & 0x11111111U;
        if (format.codes == Codes::crumbs) result = lines[which / 2] >> (which % 2 * 2) & 0x33333333U;
        if (format.codes == Codes::nibbles) result = lines[which];
        if (format.codes == Codes::eights) result = entries[which];
        if (format.codes == Codes::fours) result = entries[2 * which] | entries[2 * which + 1] << 4;
        if (format.signs == Signs::all || format.signs == Signs::even) {
            result |= lines[format.lines() - 1] << (3 - which) & 0x88888888U;
        } else if (format.signs != Signs::absent) {
            const int place = format.signs_at() + (format.signs == Signs::per_word ? which : 0);
            result |= (0U - (extra >> place & 1U)) & 0x88888888U;
        }
    }

    [[gnu::always_inline]] constexpr void factor(const Format& format, int half, Word& result) const {
        result = extra >> (format.factors == 2 ? half * format.factor_bits : 0) & ((1U << format.factor_bits) - 1);
    }
};

/// Run `index` of a row as GGUF stores it, at any address.
Run<uint32_t> read_run(TensorType type, const std::byte* row, int64_t index);

/// 256 columns of a row. Those past its end are zeros.
struct RowBlock {
    uint32_t lines[8][4];
    uint16_t units[16];
};

RowBlock read_row_block(TensorType type, const std::byte* row, int32_t columns, int32_t first_column);

}  // namespace quern::tables
