#pragma once

#include "backends/gpu/kernels/units/dpas.h"
#include "backends/gpu/kernels/units/mma.h"
#include "backends/gpu/kernels/units/software.h"
#include "backends/gpu/kernels/units/wmma.h"

/// Products of 16 x 16 x 16 tiles. A Unit hides how one kind of hardware spreads them over the lanes of a warp:
///
///   lanes, lane(), warp()
///   unhoisted_thread, unhoisted_by  hints that keep a compiler from spilling registers
///   Sums, values, run               a lane's sums; each `run` of them are neighbouring columns of one row
///   row(i), column(i)               where sum i lies
///   sides, side(i), side_row(side)  the rows of which a lane has sums
///   row_lanes, join_row(value, how) the lanes that share a row
///   load_left(block, stride)        from 16-bit values in shared memory, stored as [row][depth]
///   fetch_left(block, stride)       the same from global memory, for mma and WMMA
///   load_right(block, stride)       from [column][depth]
///   load_right_transposed           from [depth][column]
///   multiply<format>(sums, left, right)
///   multiply_codes(sums, left, right)   the same for signed bytes, two in the place of each value, with int32 sums
///   sums_of(value), finish_now(sums)    for WMMA and DPAS: int32 sums that all start there, and a hint to finish sums
///                                   where they are written, which frees the registers of their terms
///   multiply_lines(left, right)     the int32 sums of 16 by 16 lines, each a quad of signed bytes in shared memory
///   as_left<format>(sums)           one product's result as the left operand of the next
///   Pairs                           PlainPairs, or a quicker form of it
///   most_sums                       the tiles of sums that a warp has registers for
///
/// `stride` is in values, and 8 more than a multiple of 32 or so, which keeps a block's rows in different banks.
namespace quern::gpu {

template <class Unit>
struct UnitTag {
    using Type = Unit;
};

template <class First, class... Others, class Action>
auto with_unit_among(MatrixUnit unit, int32_t tile_shape, Action action) {
    // Without matrix instructions, the choice is between sizes of warp.
    if constexpr (sizeof...(Others) > 0) {
        if (First::kind != unit || (unit == MatrixUnit::none && tile_shape > 0)) {
            return with_unit_among<Others...>(unit, tile_shape, action);
        }
    }
    return action(UnitTag<First>{});
}

/// Calls `action` with the UnitTag of the family's unit.
template <class Action>
auto with_unit(const DeviceTraits& traits, KernelFamily family, Action action) {
    return with_unit_among<QUERN_UNITS>(traits.unit_for(family), traits.options[family].tile_shape, action);
}

/// 16-bit values in shared memory, laid out for the unit's loads.
template <class Unit, int rows, int columns, bool is_right = true>
struct SharedMatrix {
    /// DPAS reads a tile of its right operand in one piece if it is contiguous.
    static constexpr bool whole_tiles = is_right && Unit::kind == MatrixUnit::dpas;
    static constexpr int stride = whole_tiles ? 16 : columns + 8;
    /// From a tile to the one on its right. The spare row keeps the two in different banks.
    static constexpr int tile_apart = whole_tiles ? (rows + 1) * 16 : 16;

    alignas(16) uint16_t values[whole_tiles ? columns / 16 * tile_apart : rows * stride];

    QUERN_DEVICE uint16_t* at(unsigned row, unsigned column) {
        return values + row * stride + (whole_tiles ? column / 16 * tile_apart + column % 16 : column);
    }
    QUERN_DEVICE typename Unit::Left left(int row, int column) { return Unit::load_left(at(row, column), stride); }
    QUERN_DEVICE typename Unit::Right right(int row, int column) { return Unit::load_right(at(row, column), stride); }
};

/// Calls `use(i, load(i))` for each i. Loads run a few ahead: enough to hide their latency, and no more, which would
/// spill registers.
template <int count, class Load, class Use>
QUERN_DEVICE void pipelined(Load load, Use use) {
    constexpr int ahead = 2;
    decltype(load(0)) loaded[ahead];
    QUERN_UNROLL
    for (int i = 0; i < ahead; ++i) loaded[i] = load(i);
    QUERN_UNROLL
    for (int i = 0; i < count; ++i) {
        use(i, loaded[i % ahead]);
        if (i + ahead < count) loaded[i % ahead] = load(i + ahead);
        end_scheduling_group();
    }
}

/// Word by word, as load_words.
QUERN_DEVICE void store_words(void* destination, const Words<4>& words) {
    view<Words<4>>(destination) = {{words.at[0], words.at[1], words.at[2], words.at[3]}};
}

/// Starts copying `rows` x `columns` values, with all `threads` of the block.
template <int rows, int columns, int threads>
QUERN_DEVICE void copy_block(uint16_t* shared, int shared_stride, const uint16_t* source, int source_stride,
                             int present_rows = rows) {
    constexpr int runs = columns / 8;
    const int thread = unhoisted(thread_index());
    QUERN_UNROLL_BY(copies_in_background ? 64 : 4)
    for (int first = 0; first < rows * runs; first += threads) {
        const int row = (first + thread) / runs;
        const int column = (first + thread) % runs * 8;
        if (rows * runs % threads != 0 && row >= rows) break;
        const bool present = row < present_rows;
        copy_async(shared + row * shared_stride + column, source + (present ? row * source_stride + column : 0),
                   present);
    }
}

}  // namespace quern::gpu
