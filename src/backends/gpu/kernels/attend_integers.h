#pragma once

#include "backends/gpu/attention_parts.h"
#include "backends/gpu/kernels/kv_fetch.h"

/// Attention's scores in integers, straight from the codes of q8_0 and q4_0 keys. Each query is rounded to bytes with
/// one scale, which is enough because it has had the keys' Hadamard rotation. The matrix unit sums each block of 32
/// channels exactly, and the key's scale for that block is applied in f32.
namespace quern::gpu::kernels {

constexpr bool suits_integer_scores(TensorType key_type) {
    return key_type == TensorType::q8_0 || key_type == TensorType::q4_0;
}

/// The last place of this float is 1. An integer sum that starts at its bits therefore ends as the bits of a float,
/// and needs no conversion. A block's sum stays within 2^19, and 2^22 would fit.
inline constexpr float sum_offset = 0x1.8p23F;

/// A tile of keys in shared memory.
template <class Unit, int head_size>
struct KeyCodes {
    static constexpr int blocks = head_size / kv_block_values;

    /// Signed bytes, two in the place of each 16-bit value.
    SharedMatrix<Unit, page_tokens, head_size / 2> codes;
    alignas(16) float scales[blocks][page_tokens];
    /// What a key's scores start at, to cancel the `sum_offset` of all its blocks.
    alignas(16) float starts[page_tokens];
};

/// A block's queries in shared memory.
template <class Unit, int head_size, int queries>
struct QueryCodes {
    SharedMatrix<Unit, queries, head_size / 2, false> codes;
    float scales[queries];

    /// Rounds `count` rows of f16, and repeats the last one in the other rows. All `threads` of the block call it.
    template <int threads>
    QUERN_DEVICE void load(const uint16_t* rows, int count, TensorType key_type) {
        constexpr int row_lanes = threads / queries;
        constexpr int runs = head_size / 8 / row_lanes;
        const int row = thread_index() / row_lanes;
        const int first_run = thread_index() % row_lanes;
        const Words<4>* source = &view<Words<4>>(rows + smaller(row, count - 1) * head_size) + first_run;
        Words<4> pairs[runs];
        // Compared as bits, a NaN is the largest, and so reaches the scale and every score.
        uint32_t largest = 0;
        QUERN_UNROLL
        for (int i = 0; i < runs; ++i) {
            pairs[i] = load_words(source + i * row_lanes);
            QUERN_UNROLL
            for (const uint32_t pair : pairs[i].at)
                largest = larger(largest, larger(pair & 0x7fffU, pair >> 16 & 0x7fffU));
        }
        largest = reduce_lanes<row_lanes>(largest, [](uint32_t a, uint32_t b) { return larger(a, b); });
        const float inverse = largest > 0 ? divide_fast(127, half_to_float(largest)) : 0;
        const bool nibbles = key_type == TensorType::q4_0;
        if (first_run == 0) scales[row] = half_to_float(largest) * (nibbles ? 1.0F / 127 / 16 : 1.0F / 127);
        QUERN_UNROLL
        for (int i = 0; i < runs; ++i) {
            const auto word = [&](int a, int b, int c, int d) {
                const auto code = [&](int channel) {
                    const float value = half_to_float(pairs[i].at[channel / 2] >> (channel % 2 * 16));
                    return as_bits(math::fma(value, inverse, sum_offset)) & 0xffU;
                };
                return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
            };
            // In the order in which CodeFetch leaves the keys' channels.
            view<Words<2>>(codes.at(row, 4 * (first_run + i * row_lanes))) = {
                {nibbles ? word(0, 4, 1, 5) : word(0, 1, 2, 3), nibbles ? word(2, 6, 3, 7) : word(4, 5, 6, 7)}};
        }
    }
};

/// A KvFetch that brings values as usual, and the keys of a whole tile as codes.
template <class Unit, int head_size, int channels, int threads>
class CodeFetch : public KvFetch<Unit, head_size, channels, threads> {
    using Keys = KeyCodes<Unit, head_size>;
    /// A thread takes pieces of 16 channels, and all the scales of one token.
    static constexpr int pieces_in_row = head_size / 16;
    static constexpr int rows_together = threads / pieces_in_row;
    static constexpr int count = page_tokens / rows_together;
    using Scales = Words<Keys::blocks / 2>;

public:
    QUERN_DEVICE void start(const KvPart& keys) {
        gather<false>(keys, [](unsigned token) { return TokenPlace{0, token}; });
    }

    /// As KvFetch's. Only values are transposed.
    template <bool transposed, class Find>
    QUERN_DEVICE void gather(const KvPart& part, Find find) {
        if constexpr (transposed) {
            KvFetch<Unit, head_size, channels, threads>::template gather<true>(part, find);
        } else {
            if (part.type == TensorType::q8_0) {
                fetch_codes<4>(part, find);
            } else {
                fetch_codes<2>(part, find);
            }
            const TokenPlace place = find(Unit::unhoisted_thread() % page_tokens);
            const Scales scales = (&view<Scales>(part.tile + place.offset + part.layout.scales))[place.token];
            QUERN_UNROLL
            for (int i = 0; i < Keys::blocks / 2; ++i) scales_[i] = scales.at[i];
        }
    }

    QUERN_DEVICE void store(TensorType type, Keys& keys) const {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        uint16_t* first = keys.codes.at(thread / pieces_in_row, thread % pieces_in_row * 8);
        const auto place = [&](int i) { return first + i * rows_together * keys.codes.stride; };
        if (type == TensorType::q8_0) {
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) store_words(place(i), pieces_[i]);
        } else {
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) store_words(place(i), widen_nibbles(pieces_[i]));
        }
        float start = 0;
        QUERN_UNROLL
        for (int block = 0; block < Keys::blocks; ++block) {
            const float scale = half_to_float(scales_[block / 2] >> (block % 2 * 16));
            keys.scales[block][thread % page_tokens] = scale;
            start = math::fma(scale, -sum_offset, start);
        }
        keys.starts[thread % page_tokens] = start;
    }

private:
    template <int words, class Find>
    QUERN_DEVICE void fetch_codes(const KvPart& keys, Find find) {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        QUERN_UNROLL
        for (int i = 0; i < count; ++i) {
            const TokenPlace place = find(i * rows_together + thread / pieces_in_row);
            const Words<words>* row =
                &view<Words<words>>(keys.tile + place.offset) + size_t{place.token} * pieces_in_row;
            const Words<words> piece = row[thread % pieces_in_row];
            pieces_[i] = {};
            QUERN_UNROLL
            for (int word = 0; word < words; ++word) pieces_[i].at[word] = piece.at[word];
        }
    }

    /// With its top bit flipped, a nibble in the high half of a signed byte is 16 (code - 8).
    QUERN_DEVICE static Words<4> widen_nibbles(const Words<4>& piece) {
        constexpr uint32_t high_halves = 0xf0f0f0f0U;
        const uint32_t first = piece.at[0] ^ 0x88888888U;
        const uint32_t second = piece.at[1] ^ 0x88888888U;
        return {{first << 4 & high_halves, first & high_halves, second << 4 & high_halves, second & high_halves}};
    }

    Words<4> pieces_[count];
    uint32_t scales_[Keys::blocks / 2];
};

/// Keys past a sequence's end may stay garbage here too.
template <class Fetch, class Unit, int head_size>
QUERN_DEVICE void store_keys(const Fetch& fetched, TensorType type, KeyCodes<Unit, head_size>& keys) {
    fetched.store(type, keys);
}

/// The scores of the 16 keys from `first_key`. Tile i has the 16 queries from `first_row + i * rows_apart`.
template <class Unit, int head_size, int queries, int tiles>
QUERN_DEVICE void integer_scores(QueryCodes<Unit, head_size, queries>& query, KeyCodes<Unit, head_size>& keys,
                                 int first_row, int rows_apart, int first_key,
                                 typename Unit::Sums (&scores)[tiles][1]) {
    using Sums = typename Unit::Sums;
    const auto of_lanes_keys = [&](const float* all) { return view<Sums>(all + first_key + Unit::column(0)); };
    const Words<Unit::values> offsets = Unit::sums_of(as_bits(sum_offset));
    const Sums starts = of_lanes_keys(keys.starts);
    QUERN_UNROLL
    for (int i = 0; i < tiles; ++i) scores[i][0] = starts;
    QUERN_UNROLL
    for (int block = 0; block < keys.blocks; ++block) {
        const auto codes = keys.codes.right(first_key, 16 * block);
        const Sums scales = of_lanes_keys(keys.scales[block]);
        QUERN_UNROLL
        for (int i = 0; i < tiles; ++i) {
            Words<Unit::values> sums = offsets;
            Unit::multiply_codes(sums, query.codes.left(first_row + i * rows_apart, 16 * block), codes);
            QUERN_UNROLL
            for (int k = 0; k < Unit::values; ++k)
                scores[i][0].at[k] = math::fma(as_float(sums.at[k]), scales.at[k], scores[i][0].at[k]);
        }
        if (block % 2 == 1) end_scheduling_group();
    }
    QUERN_UNROLL
    for (int i = 0; i < tiles; ++i) {
        const float scale = query.scales[first_row + i * rows_apart + Unit::row(0)];
        QUERN_UNROLL
        for (float& score : scores[i][0].at) score *= scale;
        Unit::finish_now(scores[i][0]);
    }
}

}  // namespace quern::gpu::kernels
