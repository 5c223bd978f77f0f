#pragma once

#include "backends/gpu/kernels/weight_types.h"

/// What both layouts of weights do with the runs of formats/table_runs.h.
namespace quern::gpu {

template <int count>
QUERN_DEVICE Words<(count + 1) / 2> load_halves(const std::byte* first) {
    if constexpr (count == 1) return {{view<uint16_t>(first)}};
    return view<Words<(count + 1) / 2>>(first);
}

/// The units of one run for `count` neighbouring rows, in a block of `rows`.
template <TensorType type, int count, int rows>
class RunUnits {
public:
    QUERN_DEVICE RunUnits(const std::byte* block, int row, int run) : run_(run) {
        constexpr tables::Format format = tables::format_of(type);
        const std::byte* units = block + rows * 32 * format.lines() + 2 * row;
        if constexpr (format.scales > 0) scales_ = load_halves<count>(units + run * format.scales / 8 * 2 * rows);
        QUERN_UNROLL
        for (int i = 0; i < format.extra_units(); ++i)
            extras_[i] = load_halves<count>(units + format.extra_unit(run, i) * 2 * rows);
        if constexpr (format.factor == tables::Factor::e4m3)
            whole_ = 128 * view<float>(block + rows * format.row_bytes());
    }

    /// `run` has the row's lines.
    QUERN_DEVICE void expand(int row, tables::Run<uint32_t> run, const tables::Tables* all, uint32_t (&words)[4],
                             float (&scales)[2]) const {
        constexpr tables::Format format = tables::format_of(type);
        const auto own = [&](const Halves& halves) { return halves.at[row / 2] >> (row % 2 * 16) & 0xffffU; };
        const uint32_t units[3]{own(extras_[0]), own(extras_[1]), own(extras_[2])};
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
                scales[half] = whole_ * half_to_float(factor << 7);
            } else if constexpr (format.factor == tables::Factor::linear) {
                scales[half] = half_to_float(own(scales_)) *
                               math::fma(as_float(factor | 0x4b000000U) - 0x1p23F, format.step, format.base);
            } else {
                scales[half] = half_to_float(own(scales_));
            }
        }
    }

private:
    using Halves = Words<(count + 1) / 2>;

    Halves scales_{};
    Halves extras_[3]{};
    float whole_ = 0;
    int run_;
};

}  // namespace quern::gpu
