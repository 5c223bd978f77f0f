#pragma once

#include "backends/gpu/kernels/weight_types.h"

/// What both layouts of weights do with the runs of formats/table_runs.h.
namespace quern::gpu {

/// The 16-bit values of `count` neighbouring rows. One row's comes in a word with its neighbour's, since widening it
/// would wait for the load; `half_of_row` takes it out.
template <int count>
QUERN_DEVICE Words<(count + 1) / 2> load_halves(const std::byte* unit, int row) {
    return view<Words<(count + 1) / 2>>(unit + 2 * (row & ~1));
}

/// Row `index` of those, where `first_row` was loaded. The upper bits are garbage.
template <int count>
QUERN_DEVICE uint32_t half_of_row(const Words<(count + 1) / 2>& halves, int first_row, int index) {
    return halves.at[index / 2] >> ((count == 1 ? first_row & 1 : index % 2) * 16);
}

/// The 16-bit units of one run for `count` neighbouring rows, as they were loaded.
template <int count>
struct FetchedUnits {
    using Halves = Words<(count + 1) / 2>;

    Halves scales{};
    Halves extras[3]{};
    float tensor_scale = 0;
};

/// Decodes them, for a table type in blocks of `rows`.
template <TensorType type, int count, int rows>
class RunUnits {
public:
    QUERN_DEVICE static void fetch(const std::byte* block, int row, int run, FetchedUnits<count>& stored) {
        constexpr tables::Format format = tables::format_of(type);
        const std::byte* units = block + rows * 32 * format.lines();
        if constexpr (format.scales > 0)
            stored.scales = load_halves<count>(units + run * format.scales / 8 * 2 * rows, row);
        QUERN_UNROLL
        for (int i = 0; i < format.extra_units(); ++i)
            stored.extras[i] = load_halves<count>(units + format.extra_unit(run, i) * 2 * rows, row);
        if constexpr (format.factor == tables::Factor::e4m3)
            stored.tensor_scale = view<float>(block + rows * format.row_bytes());
    }

    QUERN_DEVICE RunUnits(const FetchedUnits<count>& stored, int row, int run)
        : stored_(stored), row_(row), run_(run) {}
    QUERN_DEVICE RunUnits(const std::byte* block, int row, int run) : row_(row), run_(run) {
        fetch(block, row, run, stored_);
    }

    /// `run` has the row's lines.
    QUERN_DEVICE void expand(int row, tables::Run<uint32_t> run, const tables::Tables* all, uint32_t (&words)[4],
                             float (&scales)[2]) const {
        constexpr tables::Format format = tables::format_of(type);
        const auto row_bits = [&](const auto& halves) { return half_of_row<count>(halves, row_, row) & 0xffffU; };
        const uint32_t units[3]{row_bits(stored_.extras[0]), row_bits(stored_.extras[1]), row_bits(stored_.extras[2])};
        run.set_extra(format, run_, units);
        run.complete(format);
        uint32_t entries[8] = {};
        QUERN_UNROLL
        for (int i = 0; i < format.indices(); ++i) {
            run.index(format, i, entries[i]);
            entries[i] = all->codebooks[format.codebook + entries[i]];
        }
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) run.word(format, i, entries, words[i]);
        QUERN_UNROLL
        for (int half = 0; half < 2; ++half) {
            uint32_t factor = 0;
            run.factor(format, half, factor);
            if constexpr (format.factor == tables::Factor::e8m0) {
                scales[half] = 0.5F * as_float(factor << 23);
            } else if constexpr (format.factor == tables::Factor::e4m3) {
                scales[half] = 128 * stored_.tensor_scale * half_to_float(factor << 7);
            } else if constexpr (format.factor == tables::Factor::linear) {
                scales[half] = half_to_float(row_bits(stored_.scales)) *
                               math::fma(as_float(factor | 0x4b000000U) - 0x1p23F, format.step, format.base);
            } else {
                scales[half] = half_to_float(row_bits(stored_.scales));
            }
        }
    }

private:
    FetchedUnits<count> stored_;
    int row_;
    int run_;
};

}  // namespace quern::gpu
