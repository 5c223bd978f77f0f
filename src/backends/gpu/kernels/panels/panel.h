#pragma once

#include "backends/gpu/kernels/table_run.h"
#include "formats/block_layout.h"

/// The layout of weights for NVIDIA's matrix instructions and packed bf16 arithmetic, and their decoders.
///
/// Of a panel's 16 x 256 weights, lane (g, t) holds rows g and g + 8, its two sides, at columns 64t to 64t + 63. That
/// is 8 runs of 8 weights on each side. The order of the depth does not matter to a product, so each run is two steps
/// of a left operand as it stands, and a lane needs no scales but those of its own columns.
///
/// A panel has exactly the bits of its GGUF blocks, in planes that a warp reads with whole loads:
///   codes     pairs of neighbouring weights, in the low and high halves of words; the bits left over at the top of the
///             halves, joined, hold the last pairs
///   factors   each lane's scales and then its minima, as one string of bits
///   row scales (blocks of 256 only) the f16 d of rows g and g + 8, then their f16 dmin
///
/// A table type has its lines in turn, each as 16 bytes of a lane: its first 32 columns on both sides, and then its
/// second. Each unit follows, for rows 0, 8, 1, 9 and so on.
namespace quern::gpu {

constexpr int bits_for(int levels) {
    int bits = 0;
    while ((1 << bits) < levels) ++bits;
    return bits;
}

template <TensorType type>
struct PanelFormat {
    using Layout = blocks::Layout<type>;
    static constexpr int bytes = panel_bytes(type);
    static constexpr int block_values = Layout::shape.values;
    static constexpr int block_bytes = type_info(type).block_bytes;
    static constexpr int group_values = Layout::shape.group_values;
    static constexpr int code_levels = Layout::shape.code_levels;
    static constexpr int code_zero = Layout::shape.code_zero;
    static constexpr int scale_zero = Layout::shape.scale_zero;
    static constexpr bool has_minimum = Layout::shape.has_minimum;
    static constexpr bool two_levels = block_values == 256;

    static constexpr int code_bits = bits_for(code_levels);
    static constexpr int code_words = 4 * code_bits;
    static constexpr int pairs_in_word = 16 / code_bits;
    static constexpr int spare_bits = 16 % code_bits;
    static constexpr int whole_pairs = code_words * pairs_in_word;

    static constexpr int groups = 2 * 64 / group_values;  ///< of a lane, the two sides alternating
    static constexpr int factor_bits = two_levels ? bits_for(Layout::shape.scale_levels) : 16;
    static constexpr int factor_bytes = groups * factor_bits * (has_minimum ? 2 : 1) / 8;  ///< 6, 8 or 16
    static constexpr int factors_at = code_words * 4 * warp_lanes;
    static constexpr int row_scales_at = factors_at + factor_bytes * warp_lanes;

    /// Pairs are numbered in the order of use.
    static constexpr int pair_index(int side, int run, int pair) { return (run * 2 + side) * 4 + pair; }
};

/// A `staged` panel has been copied to shared memory.
template <bool staged, int count>
QUERN_DEVICE Words<count> load_panel_words(const Words<count>* address) {
    if constexpr (staged)
        return *address;
    else
        return load_once(address);
}

/// One lane's part of a quantised panel.
template <TensorType type, bool staged>
class QuantisedPanel : PanelFormat<type> {
    using Format = PanelFormat<type>;

public:
    static constexpr int bytes = Format::bytes;
    /// Leaves room for the largest scale that a file can hold, times 2^133 / unit.
    static constexpr float unit = 0x1p33F;

    QUERN_DEVICE QuantisedPanel(const PackedMatrix& /*matrix*/, const std::byte* panel) {
        const int lane = lane_index();
        QUERN_UNROLL
        for (int i = 0; i < Format::code_words / 4; ++i)
            codes_[i] = load_panel_words<staged>(&view<Words<4>>(panel) + i * warp_lanes + lane);
        const std::byte* factors = panel + Format::factors_at;
        if constexpr (Format::factor_bytes == 6) {
            factors_.at[0] = load_panel_words<staged>(&view<Words<1>>(factors) + lane).at[0];
            factors_.at[1] = load_panel_words<staged>(&view<Words<1>>(factors) + warp_lanes + lane / 2).at[0];
        } else {
            factors_ = load_panel_words<staged>(&view<Factors>(factors) + lane);
        }
        if constexpr (Format::two_levels)
            row_scales_ = load_panel_words<staged>(&view<RowScales>(panel + Format::row_scales_at) + lane / 4);
    }

    /// Eight weights as bf16, divided by `unit`.
    ///
    /// Eight bits read as a bf16 are that number times 2^-133, since subnormals and the lowest binade are evenly
    /// spaced. So a masked code needs no conversion, and one multiply-add, with one rounding, makes it a weight.
    QUERN_DEVICE Words<4> run(int side, int index) const {
        const int group = index * 8 / Format::group_values * 2 + side;
        const float scale = factor(group, side, 0, 0x1p100F);
        const uint32_t scales = pack_bf16(scale, scale);
        uint32_t offsets = mul_bf16x2(scales, (0x8000U + Format::code_zero) * both);
        if constexpr (Format::has_minimum) {
            // What rounding took from the scale is given back for the middle code, which halves its effect.
            const float minimum = factor(group, side, 1, (Format::two_levels ? -1 : 1) / unit);
            const float offset = math::fma(scale - low_bf16(scales), Format::code_levels * 0x1p-134F, minimum);
            offsets = pack_bf16(offset, offset);
        }
        Words<4> weights;
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) weights.at[i] = pair(Format::pair_index(side, index, i), scales, offsets);
        return weights;
    }

private:
    using Factors = Words<(Format::factor_bytes + 3) / 4>;
    using RowScales = Words<Format::has_minimum ? 2 : 1>;
    static constexpr uint32_t both = 0x10001;

    QUERN_DEVICE uint32_t word(int index) const { return codes_[index / 4].at[index % 4]; }

    /// `which` is 0 for the scale and 1 for the minimum.
    QUERN_DEVICE float factor(int group, int side, int which, float multiplier) const {
        const int position = (which * Format::groups + group) * Format::factor_bits;
        const auto factor_word = [&](int index) {
            // Two lanes share the word that holds their last 16 bits.
            return Format::factor_bytes == 6 && index == 1 ? factors_.at[1] >> (lane_index() % 2 * 16)
                                                           : factors_.at[index];
        };
        uint32_t bits = factor_word(position / 32) >> position % 32;
        if (position % 32 + Format::factor_bits > 32) bits |= factor_word(1) << (32 - position % 32);
        if constexpr (Format::two_levels) {
            const float biased = as_float(and_or(bits, (1U << Format::factor_bits) - 1, 0x4b000000U));
            const float row_scale = half_to_float(row_scales_.at[which] >> (16 * side)) * multiplier;
            return (biased - (0x1p23F + Format::scale_zero)) * row_scale;
        } else {
            return half_to_float(bits) * multiplier;
        }
    }

    QUERN_DEVICE uint32_t pair(int index, uint32_t scales, uint32_t offsets) const {
        constexpr int bits = Format::code_bits;
        if (index >= Format::whole_pairs) return fma_bf16x2(spare_pair(index - Format::whole_pairs), scales, offsets);
        // Short codes can be read at several places of the eight bits, with a smaller scale, which saves shifts.
        const int place = index % Format::pairs_in_word;
        const int raised = place % (8 / bits) * bits;
        const uint32_t codes = word(index / Format::pairs_in_word) >> (place * bits - raised);
        const uint32_t lowered = raised == 0 ? scales : mul_bf16x2(scales, ((127U - raised) << 7) * both);
        return fma_bf16x2(codes & (((1U << bits) - 1) << raised) * both, lowered, offsets);
    }

    QUERN_DEVICE uint32_t spare_pair(int index) const {
        constexpr int spare = Format::spare_bits > 0 ? Format::spare_bits : 1;
        uint32_t codes = 0;
        QUERN_UNROLL
        for (int bit = 0; bit < Format::code_bits; ++bit) {
            const int position = index * Format::code_bits + bit;
            if (bit > 0 && position % spare != 0) continue;
            const int length = smaller(spare - position % spare, Format::code_bits - bit);
            const uint32_t aligned = word(position / spare) >> (16 - spare + position % spare - bit);
            codes |= aligned & (((1U << length) - 1) << bit) * both;
        }
        return codes;
    }

    Words<4> codes_[Format::code_words / 4];
    Factors factors_;
    RowScales row_scales_;
};

/// A panel of f32, f16 or bf16 is its runs in the order of use, 16 bytes for each lane at a time. It is too large for
/// registers, so each run is read when it is wanted.
template <TensorType type>
class FloatPanel {
public:
    static constexpr int bytes = panel_bytes(type);
    static constexpr float unit = 1;

    QUERN_DEVICE FloatPanel(const PackedMatrix& /*matrix*/, const std::byte* panel)
        : lane_words_(&view<Words<4>>(panel) + lane_index()) {}

    QUERN_DEVICE Words<4> run(int side, int index) const {
        constexpr int loads = type == TensorType::f32 ? 2 : 1;
        const Words<4>* stored = lane_words_ + (index * 2 + side) * loads * warp_lanes;
        Words<4> weights = load_once(stored);
        if constexpr (type == TensorType::f32) {
            const Words<4> rest = load_once(stored + warp_lanes);
            const auto pack = [](const Words<4>& from, int i) {
                return pack_bf16(as_float(from.at[i]), as_float(from.at[i + 1]));
            };
            weights = {{pack(weights, 0), pack(weights, 2), pack(rest, 0), pack(rest, 2)}};
        } else if constexpr (type == TensorType::f16) {
            QUERN_UNROLL
            for (uint32_t& pair : weights.at) pair = pack_bf16(half_to_float(pair), half_to_float(pair >> 16));
        }
        return weights;
    }

private:
    const Words<4>* lane_words_;
};

/// 16 values as sign * (base + steps[code]) for the codes below 8, and sign * (base - steps[code]) for the rest. A step
/// has 7 bits, so permute_bytes gives 0 for the codes of the other half, and two lookups need no choice between them.
struct ValueSteps {
    int sign = 1;
    int base = 0;
    uint32_t steps[4] = {};

    /// The values of IQ1 fall into no such halves, so its codes 8 to 10 become 4 to 6.
    constexpr explicit ValueSteps(tables::Values set)
        : sign(set == tables::Values::iq4 ? -1 : 1),
          base(set == tables::Values::iq1      ? -9
               : set == tables::Values::binary ? -1
                                               : 0) {
        for (int code = 0; code < (base == 0 ? 16 : 8); ++code) {
            const int entry_index = set == tables::Values::iq1 && code >= 4 ? code + 4 : code;
            const int step = sign * tables::value_table[static_cast<int>(set)][entry_index] - base;
            steps[code / 4] |= static_cast<uint32_t>(code < 8 ? step : -step) << code % 4 * 8;
        }
    }
};

/// It makes weights of its codes as QuantisedPanel does.
template <TensorType type, bool staged>
class TablePanel {
public:
    static constexpr int bytes = panel_bytes(type);
    static constexpr float unit = 0x1p33F;

    QUERN_DEVICE TablePanel(const PackedMatrix& matrix, const std::byte* panel) {
        constexpr tables::Format format = tables::format_of(type);
        constexpr float multiplier = ValueSteps(format.values).sign * 0x1p100F;
        const int lane = lane_index();
        Words<4> lines[4] = {};
        QUERN_UNROLL
        for (int i = 0; i < format.lines(); ++i)
            lines[i] = load_panel_words<staged>(&view<Words<4>>(panel) + i * warp_lanes + lane);
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) {
            const RunUnits<type, 2, tile_rows> units(panel, lane / 4 * 2, lane % 4 * 2 + i / 2);
            float scales[2];
            units.expand(i % 2, {{lines[0].at[i], lines[1].at[i], lines[2].at[i], lines[3].at[i]}}, matrix.tables,
                         words_[i], scales);
            QUERN_UNROLL
            for (int half = 0; half < 2; ++half)
                scales_[i][half] = pack_bf16(scales[half] * multiplier, scales[half] * multiplier);
        }
    }

    QUERN_DEVICE Words<4> run(int side, int index) const {
        constexpr tables::Format format = tables::format_of(type);
        constexpr ValueSteps values(format.values);
        const int word_row = index / 4 * 2 + side;
        const uint32_t scales = scales_[word_row][format.factors == 2 ? index % 4 / 2 : 0];
        const uint32_t offsets = mul_bf16x2(scales, 0x8080U * both);
        Words<4> weights;
        uint32_t word = words_[word_row][index % 4];
        if constexpr (format.values == tables::Values::iq1) word = and_or(word >> 1, 0x44444444U, word & 0x33333333U);
        QUERN_UNROLL
        for (int i = 0; i < 2; ++i) {
            uint32_t four = static_cast<uint32_t>(128 + values.base) * 0x01010101U +
                            permute_bytes(values.steps[0], values.steps[1], word >> (16 * i));
            if constexpr (values.base == 0)
                four -= permute_bytes(values.steps[2], values.steps[3], (word ^ 0x88888888U) >> (16 * i));
            const uint32_t odd = permute_bytes(four, 0, 0x4341);
            // A product, since the unit for logic is the busier one.
            weights.at[i] = fma_bf16x2(odd * 0xffffff00U + four, scales, offsets);
            weights.at[2 + i] = fma_bf16x2(odd, scales, offsets);
        }
        return weights;
    }

private:
    static constexpr uint32_t both = 0x10001;

    uint32_t words_[4][4];
    uint32_t scales_[4][2];  ///< of each half of a run
};

/// A table type of two-bit codes, which need no table. It keeps what it loaded as it is, so that making one waits for
/// nothing.
template <TensorType type, bool staged>
class CrumbPanel {
public:
    static constexpr int bytes = panel_bytes(type);
    static constexpr float unit = 0x1p33F;

    CrumbPanel() = default;
    QUERN_DEVICE CrumbPanel(const PackedMatrix& /*matrix*/, const std::byte* panel) {
        constexpr tables::Format format = tables::format_of(type);
        static_assert(format.scales <= 4, "a lane's 64 columns share one scale");
        const int lane = lane_index();
        QUERN_UNROLL
        for (int i = 0; i < 2; ++i)
            lines_[i] = load_panel_words<staged>(&view<Words<4>>(panel) + i * warp_lanes + lane);
        const auto* units = &view<Words<1>>(panel + sizeof lines_ * warp_lanes);
        scales_ = load_panel_words<staged>(units + lane % 4 * format.scales / 4 * (tile_rows / 2) + lane / 4).at[0];
    }

    QUERN_DEVICE Words<4> run(int side, int index) const {
        const float scale = half_to_float(scales_ >> (16 * side)) * 0x1p100F;
        const uint32_t scales = pack_bf16(scale, scale);
        const uint32_t offsets = mul_bf16x2(scales, 0x8001U * both);
        // Swapping a line's middle bytes puts neighbours in its two halves.
        const uint32_t line = permute_bytes(lines_[index % 4 / 2].at[index / 4 * 2 + side], 0, 0x3120);
        Words<4> weights;
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int raised = i / 2 * 4 + index % 2 * 2;
            const uint32_t lowered = raised == 0 ? scales : mul_bf16x2(scales, ((127U - raised) << 7) * both);
            weights.at[i] = fma_bf16x2(line >> (i % 2 * 8) & (3U << raised) * both, lowered, offsets);
        }
        return weights;
    }

private:
    static constexpr uint32_t both = 0x10001;

    Words<4> lines_[2];
    uint32_t scales_;  ///< f16, of the two sides
};

template <TensorType type, bool staged = false>
using Panel = std::conditional_t<is_float_type(type), FloatPanel<type>,
                                 std::conditional_t<has_crumbs(type), CrumbPanel<type, staged>,
                                                    std::conditional_t<is_table_type(type), TablePanel<type, staged>,
                                                                       QuantisedPanel<type, staged>>>>;

Launch panel_repack(const std::byte* stored, const PackedMatrix& destination);
std::vector<Launch> panel_matvec(const Matvec& product, const DeviceTraits& traits);
Launch panel_gemm(const PackedGemm& product, const DeviceTraits& traits);
Launch panel_int8_weights(const Int8WeightArgs& args, const DeviceTraits& traits);

/// Calls `use(side, run, weights)` for all that this lane holds of panel `index` of the matrix.
template <class Use>
QUERN_DEVICE void decode_panel(const PackedMatrix& matrix, int64_t index, Use use) {
    with_exact_type(matrix.type, [&](auto tag) {
        using Decoder = Panel<decltype(tag)::type>;
        const Decoder panel(matrix, matrix.data + index * Decoder::bytes);
        QUERN_UNROLL
        for (int i = 0; i < 16; ++i) {
            Words<4> weights = panel.run(i % 2, i / 2);
            QUERN_UNROLL
            for (uint32_t& pair : weights.at) pair = mul_bf16x2(pair, (as_bits(Decoder::unit) >> 16) * 0x10001U);
            use(i % 2, i / 2, weights);
        }
    });
}

}  // namespace quern::gpu
