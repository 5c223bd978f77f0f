#pragma once

#include <algorithm>
#include <numeric>

#include "backends/gpu/kernels/common.h"

/// Reads and writes the tiles of device/kv_layout.h in runs of 8 channels, numbered through the whole tile.
namespace quern::gpu {

QUERN_DEVICE std::byte* key_tile(const AttentionArgs& attention, int slot, int tile, int kv_head) {
    const Batch& batch = attention.batch;
    const int64_t page = batch.page_tables[int64_t{slot} * batch.pages_per_slot + tile];
    const int head_bytes = attention.key_layout.bytes + attention.value_layout.bytes;
    return attention.pages + (page * attention.cache.heads + kv_head) * head_bytes;
}

/// Quantises a block of 32 with the three neighbouring lanes. The whole warp calls it; `present` lanes write.
QUERN_DEVICE void store_quantised_run(TensorType type, const KvTileLayout& layout, std::byte* tile, int run,
                                      const Floats<8>& values, bool present) {
    float most = values.at[0];
    float least = values.at[0];
    QUERN_UNROLL
    for (int i = 1; i < 8; ++i) {
        most = math::fmax(most, values.at[i]);
        least = math::fmin(least, values.at[i]);
    }
    most = max_lanes<4>(most);
    least = -max_lanes<4>(-least);

    const bool has_minimum = type == TensorType::q4_1 || type == TensorType::q5_1;
    const float top = type == TensorType::q5_0 || type == TensorType::q5_1 ? 31 : 15;
    const float zero = has_minimum || type == TensorType::q8_0 ? 0 : (top + 1) / 2;
    const float extreme = most >= -least ? most : least;
    const float scale = type == TensorType::q8_0 ? math::fabs(extreme) / 127
                        : has_minimum            ? (most - least) / top
                                                 : extreme / -zero;
    const float inverse = scale != 0 ? 1 / scale : 0;
    Words<2> bytes{};
    uint32_t nibbles = 0;
    uint32_t high_bits = 0;
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) {
        const float rounded = math::rint((values.at[i] - (has_minimum ? least : 0)) * inverse);
        const auto code = static_cast<uint32_t>(static_cast<int>(math::fmin(top, rounded + zero)));
        bytes.at[i / 4] |= (static_cast<uint32_t>(static_cast<int>(rounded)) & 0xffU) << (i % 4 * 8);
        nibbles |= (code & 15U) << (i / 2 * 4 + i % 2 * 16);
        high_bits |= (code >> 4 & 1U) << (run % 4 * 4 + i / 2 + i % 2 * 16);
    }
    high_bits = reduce_lanes<4>(high_bits, [](uint32_t a, uint32_t b) { return a | b; });
    if (!present) return;
    if (type == TensorType::q8_0) {
        view<Words<2>>(tile + 8 * run) = bytes;
    } else {
        view<uint32_t>(tile + 4 * run) = nibbles;
    }
    if (run % 4 != 0) return;
    view<uint16_t>(tile + layout.scales + run / 2) = static_cast<uint16_t>(pack_f16(scale, 0));
    if (has_minimum) view<uint16_t>(tile + layout.minima + run / 2) = static_cast<uint16_t>(pack_f16(least, 0));
    if (top == 31) view<uint32_t>(tile + layout.high_bits + run) = high_bits;
}

QUERN_DEVICE void store_kv_run(TensorType type, const KvTileLayout& layout, std::byte* tile, int run,
                               const Floats<8>& values, bool present) {
    if (type == TensorType::f32) {
        if (present) view<Floats<8>>(tile + 32 * run) = values;
    } else if (type == TensorType::f16 || type == TensorType::bf16) {
        if (present)
            view<Words<4>>(tile + 16 * run) =
                type == TensorType::f16 ? narrow<Half::f16>(values) : narrow<Half::bf16>(values);
    } else {
        store_quantised_run(type, layout, tile, run, values, present);
    }
}

/// A run as it is stored.
template <TensorType type>
struct StoredRun {
    static constexpr bool quantised = type != TensorType::f32 && type != TensorType::f16 && type != TensorType::bf16;
    static constexpr bool five_bits = type == TensorType::q5_0 || type == TensorType::q5_1;
    static constexpr bool has_minimum = type == TensorType::q4_1 || type == TensorType::q5_1;
    static constexpr int words = type == TensorType::f32 ? 8 : !quantised ? 4 : type == TensorType::q8_0 ? 2 : 1;

    Words<words> codes{};
    uint32_t high_bits = 0;
    uint32_t scale = 0;
    uint32_t minimum = 0;

    /// Loads run `first + ahead`. `ahead` is a multiple of 4, and as a constant it costs no arithmetic.
    QUERN_DEVICE void load(const KvTileLayout& layout, const std::byte* tile, unsigned first, int ahead) {
        codes = (&view<Words<words>>(tile) + first)[ahead];
        if (quantised) scale = (&view<uint16_t>(tile + layout.scales) + first / 4)[ahead / 4];
        if (has_minimum) minimum = (&view<uint16_t>(tile + layout.minima) + first / 4)[ahead / 4];
        if (five_bits) high_bits = (&view<uint32_t>(tile + layout.high_bits) + first / 4)[ahead / 4] >> (first % 4 * 4);
    }

    QUERN_DEVICE void clear() {
        if (!quantised) codes = {};
        scale = minimum = 0;
    }

    /// A code in the mantissa of the f16 1024 is added to it, which is far cheaper than a conversion.
    QUERN_DEVICE uint32_t f16_pair(int i) const {
        constexpr uint32_t both = 0x10001;
        if constexpr (type == TensorType::f32) {
            return pack_f16(as_float(codes.at[2 * i]), as_float(codes.at[2 * i + 1]));
        } else if constexpr (type == TensorType::bf16) {
            return pack_f16(low_bf16(codes.at[i]), high_bf16(codes.at[i]));
        } else if constexpr (type == TensorType::f16) {
            return codes.at[i];
        } else {
            constexpr uint32_t zero = type == TensorType::q8_0 ? 128 : has_minimum ? 0 : five_bits ? 16 : 8;
            uint32_t biased = 0;
            if constexpr (type == TensorType::q8_0) {
                biased = permute_bytes(codes.at[i / 2] ^ 0x80808080U, 0x64, i % 2 == 0 ? 0x4140 : 0x4342);
            } else {
                biased = and_or(codes.at[0] >> (4 * i), 15 * both, 0x6400 * both);
                if (five_bits) biased = and_or(high_bits << (4 - i), 16 * both, biased);
            }
            return fma_f16x2(add_f16x2(biased, (0xe400 + zero) * both), permute_bytes(scale, 0, 0x1010),
                             has_minimum ? minimum * both : 0);
        }
    }
};

/// Converts `channels` channels, from `first_channel`, of every token of a tile to f16, with `threads` threads, of
/// which this is `thread`. Tokens from `tokens` on read as zeros. Calls `store(token, run in the row, values)`.
/// As many loads are in flight as fit in about 48 / `thrift` registers.
template <int head_size, int channels, int threads, int thrift = 1, class Store>
QUERN_DEVICE void load_kv_tile(TensorType type, const KvTileLayout& layout, const std::byte* tile, int first_channel,
                               int tokens, unsigned thread, Store store) {
    constexpr int runs_in_row = channels / 8;
    constexpr int runs_for_thread = page_tokens * runs_in_row / threads;
    constexpr bool whole_rows = threads % runs_in_row == 0;
    const unsigned first_run = (thread / runs_in_row * head_size + first_channel) / 8 + thread % runs_in_row;
    const auto convert = [&](auto empty) {
        using Run = decltype(empty);
        constexpr int roomy = Run::words == 8 ? 2 : Run::words == 4 || Run::five_bits ? 8 : 16;
        constexpr int most = ceil_div(roomy, thrift);
        constexpr int batch = std::gcd(runs_for_thread, most);
        QUERN_UNROLL_BY(thrift > 1 ? 1 : 64)
        for (int first = 0; first < runs_for_thread; first += batch) {
            Run runs[batch];
            QUERN_UNROLL
            for (int i = 0; i < batch; ++i)
                runs[i].load(layout, tile, first_run, (first + i) * threads * (head_size / channels));
            QUERN_UNROLL
            for (int i = 0; i < batch; ++i) {
                const unsigned index = (first + i) * threads + thread;
                const unsigned token =
                    whole_rows ? (first + i) * (threads / runs_in_row) + thread / runs_in_row : index / runs_in_row;
                Run& run = runs[i];
                if (static_cast<int>(token) >= tokens) run.clear();
                store(token, (whole_rows ? thread : index) % runs_in_row,
                      Words<4>{{run.f16_pair(0), run.f16_pair(1), run.f16_pair(2), run.f16_pair(3)}});
            }
        }
    };
    static_assert(kv_types.size() == 8, "each type needs its case; the recorder refuses all others");
    // clang-format off
    switch (type) {
        case TensorType::f32: return convert(StoredRun<TensorType::f32>{});
        case TensorType::bf16: return convert(StoredRun<TensorType::bf16>{});
        case TensorType::q8_0: return convert(StoredRun<TensorType::q8_0>{});
        case TensorType::q5_1: return convert(StoredRun<TensorType::q5_1>{});
        case TensorType::q5_0: return convert(StoredRun<TensorType::q5_0>{});
        case TensorType::q4_1: return convert(StoredRun<TensorType::q4_1>{});
        case TensorType::q4_0: return convert(StoredRun<TensorType::q4_0>{});
        default: return convert(StoredRun<TensorType::f16>{});
    }
    // clang-format on
}

}  // namespace quern::gpu
