#pragma once

/// What every kernel builds on. The platform's header supplies, in quern::gpu:
///
///   QUERN_DEVICE, QUERN_UNROLL        a function that kernels inline; a loop that must keep its arrays in registers
///   thread_index, block_x/y/z, block_threads, sync_block, sync_warp, shuffle, shuffle_xor
///   sync_shared                       a sync_block that orders only shared memory, so other loads stay in flight
///   load_once, prefetch               for data that is streamed; a hint to fetch a line towards the last cache
///   gemv_fetches_ahead                whether one row loads its next run early, which on an Arc spills
///   copy_async, commit_copies, await_copies<pending>      16 bytes to shared memory, or zeros
///   pack_bf16, pack_f16, half_to_float, add_f16x2, fma_f16x2, max_f16x2, permute_bytes, and_or, dot_bytes
///   permutes_by_any_order             whether permute_bytes is one instruction even if its order varies
///   shuffle_bytes, if shuffles_bytes  like permute_bytes, with a whole byte for each selector, which may vary
///   exp2_fast, rsqrt_fast, divide_fast, sine_cosine, and <cmath> as math::
///   the instructions of each matrix unit that it has (see units/), and QUERN_UNITS, which lists those units
///   end_scheduling_group, unhoisted   hints that keep a compiler from spilling registers. The second takes only
///                                     values from 0 to 1023, since some platforms mask its result to that range
///   unhoisted_by(value, varying)      the value, which to Intel's compiler now seems to depend on something that
///                                     varies in a loop, and lies between 0 and 2^30
///   same_in_warp(value)               tells the compiler so, which then uses scalar registers and branches
///   load_fresh, store_through, sync_system      for memory that another device uses meanwhile: a load and a store that
///                                     pass the caches, or else what writes those back and empties them
///   await_dependencies, admit_next_kernel       see `launch`
///   launch(name, kernel, grid, threads, shared bytes)
///
/// A kernel is a struct whose call operator takes the block's shared memory. It starts once the kernels before it
/// have finished, unless it declares `starts_early`: then it may start sooner, and must call await_dependencies before
/// it touches anything that they write or read. One that declares `waits_for_peers` keeps later kernels from starting
/// early until it calls admit_next_kernel. Its warps have 32 lanes, unless it names a `Unit` that has fewer.
#include QUERN_GPU_PLATFORM

#include <cstdint>

#include "backends/gpu/shared_kernels.h"

namespace quern::gpu {

inline constexpr float log2_e = 1.4426950408889634F;
inline constexpr float infinity = __builtin_huge_valf();

template <class T>
QUERN_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

template <class T>
QUERN_DEVICE T larger(T a, T b) {
    return a < b ? b : a;
}

QUERN_DEVICE int lane_index() {
    return thread_index() % warp_lanes;
}

QUERN_DEVICE int warp_index() {
    return thread_index() / warp_lanes;
}

/// Over each aligned run of `lanes` lanes, all of which get the result.
template <int lanes = warp_lanes, class T, class Join>
QUERN_DEVICE T reduce_lanes(T value, Join join) {
    QUERN_UNROLL
    for (int distance = 1; distance < lanes; distance *= 2) value = join(value, shuffle_xor(value, distance));
    return value;
}

template <int lanes = warp_lanes>
QUERN_DEVICE float sum_lanes(float value) {
    return reduce_lanes<lanes>(value, [](float a, float b) { return a + b; });
}

template <int lanes = warp_lanes>
QUERN_DEVICE float max_lanes(float value) {
    return reduce_lanes<lanes>(value, [](float a, float b) { return math::fmax(a, b); });
}

/// `scratch` has room for a value from each warp.
template <class T, class Join>
QUERN_DEVICE T reduce_block(T value, T* scratch, T neutral, Join join) {
    value = reduce_lanes(value, join);
    sync_block();
    if (lane_index() == 0) scratch[warp_index()] = value;
    sync_block();
    return reduce_lanes(lane_index() < block_threads() / warp_lanes ? scratch[lane_index()] : neutral, join);
}

QUERN_DEVICE float sum_block(float value, float* scratch) {
    return reduce_block(value, scratch, 0.0F, [](float a, float b) { return a + b; });
}

QUERN_DEVICE float max_block(float value, float* scratch) {
    return reduce_block(value, scratch, -infinity, [](float a, float b) { return math::fmax(a, b); });
}

QUERN_DEVICE float exp_fast(float x) {
    return exp2_fast(x * log2_e);
}

QUERN_DEVICE float sigmoid(float x) {
    return divide_fast(1, 1 + exp_fast(-x));
}

QUERN_DEVICE float silu(float x) {
    return x * sigmoid(x);
}

QUERN_DEVICE float low_bf16(uint32_t pair) {
    return as_float(pair << 16);
}

QUERN_DEVICE float high_bf16(uint32_t pair) {
    return as_float(pair & 0xffff0000U);
}

QUERN_DEVICE uint16_t to_bf16(float value) {
    return static_cast<uint16_t>(pack_bf16(value, 0));
}

/// Reads or writes memory as another type, whose alignment it has.
template <class T>
QUERN_DEVICE T& view(void* address) {
    return *static_cast<T*>(address);
}

template <class T>
QUERN_DEVICE const T& view(const void* address) {
    return *static_cast<const T*>(address);
}

/// Word by word, since a whole struct that is only ever copied may not get registers.
QUERN_DEVICE Words<4> load_words(const void* source) {
    const Words<4> words = view<Words<4>>(source);
    return {{words.at[0], words.at[1], words.at[2], words.at[3]}};
}

template <int count>
QUERN_DEVICE Floats<count> widen_bf16(const Words<count / 2>& pairs) {
    Floats<count> values;
    QUERN_UNROLL
    for (int i = 0; i < count / 2; ++i) {
        values.at[2 * i] = low_bf16(pairs.at[i]);
        values.at[2 * i + 1] = high_bf16(pairs.at[i]);
    }
    return values;
}

template <Half format, int count>
QUERN_DEVICE Words<count / 2> narrow(const Floats<count>& values) {
    Words<count / 2> pairs;
    QUERN_UNROLL
    for (int i = 0; i < count / 2; ++i) {
        pairs.at[i] = (format == Half::f16 ? pack_f16 : pack_bf16)(values.at[2 * i], values.at[2 * i + 1]);
    }
    return pairs;
}

template <int count>
QUERN_DEVICE float sum_of_squares(const Floats<count>& values) {
    float sum = 0;
    QUERN_UNROLL
    for (int i = 0; i < count; ++i) sum = math::fma(values.at[i], values.at[i], sum);
    return sum;
}

template <int count>
QUERN_DEVICE Floats<count> plus(Floats<count> values, const float* added) {
    const Floats<count> loaded = view<Floats<count>>(added);
    QUERN_UNROLL
    for (int i = 0; i < count; ++i) values.at[i] += loaded.at[i];
    return values;
}

QUERN_DEVICE float load_value(const OutputRows& rows, int row, int column) {
    const int64_t index = int64_t{row} * rows.stride + column;
    return rows.small_batch ? view<float>(rows.values + 4 * index) : low_bf16(view<uint16_t>(rows.values + 2 * index));
}

/// `column` is a multiple of `count`.
template <int count>
QUERN_DEVICE Floats<count> load_values(const OutputRows& rows, int row, int column) {
    const int64_t index = int64_t{row} * rows.stride + column;
    if (rows.small_batch) return view<Floats<count>>(rows.values + 4 * index);
    return widen_bf16<count>(view<Words<count / 2>>(rows.values + 2 * index));
}

/// Whole warps call this, with neighbouring lanes at neighbouring columns. `present` lanes write.
template <int count>
QUERN_DEVICE void store_values(const InputRows& rows, int row, int column, const Floats<count>& values, bool present) {
    if constexpr (count == 1) {
        if (present) rows.values[rows.offset(row, column)] = to_bf16(values.at[0]);
    } else {
        if (present) view<Words<count / 2>>(rows.values + rows.offset(row, column)) = narrow<Half::bf16>(values);
    }
    if (rows.runs == nullptr) return;
    float largest = 0;
    QUERN_UNROLL
    for (const float value : values.at) largest = math::fmax(largest, math::fabs(value));
    largest = max_lanes<16 / count>(largest);
    const float inverse = largest > 0x1p-100F ? divide_fast(127, largest) : 0;
    Words<(count + 3) / 4> codes{};
    float sum = 0;
    QUERN_UNROLL
    for (int i = 0; i < count; ++i) {
        // A value that is not finite makes the total NaN, and with it every product.
        const float code = math::rint(values.at[i] * inverse);
        codes.at[i / 4] |= (as_bits(code + 0x1.8p23F) & 0xffU) << (i % 4 * 8);
        sum += code;
    }
    sum = sum_lanes<16 / count>(sum);
    if (!present) return;
    QuantisedRun& run = rows.runs[row * (rows.width / 32) + column / 32];
    if constexpr (count == 1) {
        (&view<uint8_t>(run.codes))[column % 32] = static_cast<uint8_t>(codes.at[0]);
    } else {
        view<decltype(codes)>(run.codes + column % 32 / 4) = codes;
    }
    if (column % 16 != 0) return;
    run.scales[column % 32 / 16] = largest * (1.0F / 127);
    run.totals[column % 32 / 16] = largest * (1.0F / 127) * sum;
}

/// What finishes a row's half-done norm, or else 1. A whole warp calls it, and one of 16 lanes adds as one of 32 does.
template <int lanes = warp_lanes>
QUERN_DEVICE float norm_factor(const InputRows& input, int row) {
    if (input.squares == nullptr) return 1;
    const int count = input.width / 32;
    const auto* squares = &view<Floats<2>>(input.squares) + row * count;
    float total = 0;
    QUERN_UNROLL
    for (int first = 0; first < warp_lanes; first += lanes) {
        float sum = 0;
        QUERN_UNROLL_BY(5)
        for (int i = first + thread_index() % lanes; i < count; i += warp_lanes)
            sum += squares[i].at[0] + squares[i].at[1];
        total += sum_lanes<lanes>(sum);
    }
    return rsqrt_fast(total / static_cast<float>(input.width) + input.epsilon);
}

/// What a block of a routed product does.
struct RoutedJob {
    bool present;
    int input_row;
    int output_row;
    int first_matrix;
    int expert;
};

QUERN_DEVICE RoutedJob routed_job(const Matvec& product) {
    const ChoiceRange& all = product.choices;
    const int job = block_y() - product.fetching_rows();
    const int row = job / all.taken();
    if (row >= *product.row_count) return {};
    const int choice = all.first + job % all.taken();
    const int pair = row * (all.used + 1) + choice;
    await_dependencies();
    return {true, product.ending == Matvec::Ending::activate ? row : pair, pair, choice == all.used ? 2 : 0,
            all.table[pair].expert};
}

/// One of the slices into which the batch's spans are cut.
struct SpanSlice {
    BatchSpan span;  ///< with no rows if there is no such slice
    int first;       ///< in units, from the span's start
};

/// Cuts each span's rows, at `units_per_row` each, into slices of `size` units, and finds slice `index`.
QUERN_DEVICE SpanSlice find_span_slice(const Batch& batch, int index, int units_per_row, int size) {
    const int spans = batch.counts->spans;
    // Where many requests decode together, no span has a second slice, and a search would outlast a block's work.
    if ((batch.counts->rows - spans + 1) * units_per_row <= size)
        return {index < spans ? batch.spans[index] : BatchSpan{}, 0};
    for (int i = 0; i < spans; ++i) {
        const int slices = ceil_div(batch.spans[i].rows * units_per_row, size);
        if (index < slices) return {batch.spans[i], index * size};
        index -= slices;
    }
    return {{}, 0};
}

}  // namespace quern::gpu
