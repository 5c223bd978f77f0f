#pragma once

#include "backends/gpu/kernels/pairs.h"

/// Reads and writes the tiles of device/kv_layout.h in runs of 8 channels, numbered through the whole tile.
namespace quern::gpu {

QUERN_DEVICE int64_t page_of(const Batch& batch, int slot, int tile) {
    return batch.page_tables[int64_t{slot} * batch.pages_per_slot + tile];
}

QUERN_DEVICE std::byte* key_tile(const AttentionArgs& attention, int slot, int tile, int kv_head) {
    const int64_t page = page_of(attention.batch, slot, tile);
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

/// Reads a run of one type through four words: its 16-bit values, or else its codes, high bits, scale and minimum.
template <TensorType type>
struct StoredRun {
    static constexpr bool is_f32 = type == TensorType::f32;
    static constexpr bool quantised = !is_f32 && type != TensorType::f16 && type != TensorType::bf16;
    static constexpr bool five_bits = type == TensorType::q5_0 || type == TensorType::q5_1;
    static constexpr bool has_minimum = type == TensorType::q4_1 || type == TensorType::q5_1;

    /// Of run `first + ahead`. `ahead` is a multiple of 4, and as a constant it costs no arithmetic.
    QUERN_DEVICE static Words<4> fetch(const KvTileLayout& layout, const std::byte* tile, unsigned first, int ahead) {
        if constexpr (is_f32) return narrow<Half::f16>((&view<Floats<8>>(tile) + first)[ahead]);
        if constexpr (!quantised) return load_words(&view<Words<4>>(tile) + first + ahead);
        Words<4> words{};
        if (type == TensorType::q8_0) {
            const Words<2> codes = (&view<Words<2>>(tile) + first)[ahead];
            words.at[0] = codes.at[0];
            words.at[1] = codes.at[1];
        } else {
            words.at[0] = (&view<uint32_t>(tile) + first)[ahead];
        }
        if (five_bits) words.at[1] = (&view<uint32_t>(tile + layout.high_bits) + first / 4)[ahead / 4];
        words.at[2] = (&view<uint16_t>(tile + layout.scales) + first / 4)[ahead / 4];
        if (has_minimum) words.at[3] = (&view<uint16_t>(tile + layout.minima) + first / 4)[ahead / 4];
        return words;
    }

    /// `place` is the run's among the four of its block.
    template <class Pairs>
    QUERN_DEVICE static Words<4> to_f16(const Words<4>& words, unsigned place) {
        constexpr uint32_t both = 0x10001;
        const uint32_t scales = quantised ? Pairs::twice(words.at[2]) : 0;
        const uint32_t minima = has_minimum ? Pairs::twice(words.at[3]) : 0;
        Words<4> pairs;
        QUERN_UNROLL
        for (int i = 0; i < 4; ++i) {
            if constexpr (!quantised) {
                const uint32_t pair = words.at[i];
                pairs.at[i] = type == TensorType::bf16 ? pack_f16(low_bf16(pair), high_bf16(pair)) : pair;
            } else if constexpr (type == TensorType::q8_0) {
                pairs.at[i] = Pairs::multiply(Pairs::of_bytes(words.at[i / 2], i % 2), scales);
            } else {
                // A code in the mantissa of the f16 1024 is added to it, which is far cheaper than a conversion.
                constexpr uint32_t zero = has_minimum ? 0 : five_bits ? 16 : 8;
                uint32_t biased = and_or(words.at[0] >> (4 * i), 15 * both, 0x6400 * both);
                if (five_bits) biased = and_or(words.at[1] >> (4 * place) << (4 - i), 16 * both, biased);
                const uint32_t codes = Pairs::add(biased, 0xe400 + zero);
                pairs.at[i] = has_minimum ? Pairs::fma(codes, scales, minima) : Pairs::multiply(codes, scales);
            }
        }
        return pairs;
    }
};

template <class Action>
QUERN_DEVICE void with_kv_type(TensorType type, Action action) {
    static_assert(kv_types.size() == 8, "each type needs its case; the recorder refuses all others");
    // clang-format off
    switch (type) {
        case TensorType::f32: return action(StoredRun<TensorType::f32>{});
        case TensorType::bf16: return action(StoredRun<TensorType::bf16>{});
        case TensorType::q8_0: return action(StoredRun<TensorType::q8_0>{});
        case TensorType::q5_1: return action(StoredRun<TensorType::q5_1>{});
        case TensorType::q5_0: return action(StoredRun<TensorType::q5_0>{});
        case TensorType::q4_1: return action(StoredRun<TensorType::q4_1>{});
        case TensorType::q4_0: return action(StoredRun<TensorType::q4_0>{});
        default: return action(StoredRun<TensorType::f16>{});
    }
    // clang-format on
}

}  // namespace quern::gpu
