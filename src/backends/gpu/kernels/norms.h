#pragma once

#include "backends/gpu/kernels/common.h"

/// For the kernels that give each row a block.
namespace quern::gpu::kernels {

inline constexpr int row_threads = 256;
inline constexpr int row_step = 8 * row_threads;

/// Stores `values_at(column)` for every run of 8 of `width` columns, from the output's column `first`.
template <class Values>
QUERN_DEVICE void store_row(const InputRows& output, int row, int first, int width, Values values_at) {
    for (int column = 8 * thread_index(); column < round_up(width, 8 * warp_lanes); column += row_step) {
        store_values(output, row, first + column, column < width ? values_at(column) : Floats<8>{}, column < width);
    }
}

/// What a norm multiplies by, given this thread's part of the sum of squares.
QUERN_DEVICE float block_factor(float squares, int width, const RmsNorm& norm, std::byte* shared) {
    return rsqrt_fast(sum_block(squares, &view<float>(shared)) / static_cast<float>(width) + norm.epsilon);
}

template <class Values>
QUERN_DEVICE float row_factor(int width, const RmsNorm& norm, std::byte* shared, Values values_at) {
    float squares = 0;
    for (int column = 8 * thread_index(); column < width; column += row_step)
        squares += sum_of_squares(values_at(column));
    return block_factor(squares, width, norm, shared);
}

QUERN_DEVICE Floats<8> weighted(Floats<8> values, float factor, const RmsNorm& norm, int column) {
    const Floats<8> weights = view<Floats<8>>(norm.weight + column);
    QUERN_UNROLL
    for (int i = 0; i < 8; ++i) values.at[i] *= factor * weights.at[i];
    return values;
}

/// Returns what gives the normed row's runs.
template <class Values>
QUERN_DEVICE auto normed(int width, const RmsNorm& norm, std::byte* shared, Values values_at) {
    const float factor = row_factor(width, norm, shared, values_at);
    return [=](int column) { return weighted(values_at(column), factor, norm, column); };
}

QUERN_DEVICE auto runs_of(const float* row) {
    return [=](int column) { return view<Floats<8>>(row + column); };
}

/// Of eight values in each of `count` parts of a split product, which lie `apart` values from each other.
QUERN_DEVICE Floats<8> sum_of_parts(const uint16_t* first, int count, int apart) {
    // A few at a time, so that their loads overlap.
    constexpr int together = 4;
    Floats<8> sum{};
    QUERN_ROLLED
    for (int done = 0; done < count; done += together) {
        Words<4> parts[together] = {};
        QUERN_UNROLL
        for (int i = 0; i < together; ++i) {
            if (done + i < count) parts[i] = load_words(first + int64_t{done + i} * apart);
        }
        QUERN_UNROLL
        for (const Words<4>& part : parts) {
            const Floats<8> values = widen_bf16<8>(part);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) sum.at[i] += values.at[i];
        }
    }
    return sum;
}

/// op::Residual for one row. If it `adds`, `add_to(values, column)` returns those values plus a run of y.
template <class AddTo>
QUERN_DEVICE void join_residual(const ResidualArgs& residual, int row, int width, bool adds, std::byte* shared,
                                AddTo add_to) {
    float* stream_row = residual.stream + int64_t{row} * width;
    const bool post_norms = adds && residual.post_norm.weight != nullptr;
    const auto result_at = [&](int column) { return add_to(Floats<8>{}, column); };
    const float post_factor = post_norms ? row_factor(width, residual.post_norm, shared, result_at) : 1;
    float squares = 0;
    for (int column = 8 * thread_index(); column < width; column += row_step) {
        Floats<8> values = post_norms ? Floats<8>{} : view<Floats<8>>(stream_row + column);
        if (adds) values = add_to(values, column);
        if (post_norms) values = plus(weighted(values, post_factor, residual.post_norm, column), stream_row + column);
        QUERN_UNROLL
        for (int i = 0; i < 8; ++i) values.at[i] *= residual.scale;
        if (adds || residual.scale != 1) view<Floats<8>>(stream_row + column) = values;
        squares += sum_of_squares(values);
    }
    const RmsNorm& norm = residual.next_norm;
    if (norm.weight == nullptr) return;
    const float factor = block_factor(squares, width, norm, shared);
    store_row(residual.normed, row, 0, width,
              [&](int column) { return weighted(view<Floats<8>>(stream_row + column), factor, norm, column); });
}

}  // namespace quern::gpu::kernels
