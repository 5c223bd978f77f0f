// Flash attention straight from the cache. A block takes some queries of one KV head and the key tiles of one split,
// and converts each tile to f16 in shared memory, where all those queries use it.

#include <algorithm>
#include <cmath>
#include <string>

#include "backends/gpu/attention_parts.h"
#include "backends/gpu/kernels/kv_tile.h"
#include "backends/gpu/kernels/softmax.h"
#include "base/error.h"

namespace quern::gpu {
namespace kernels {

template <int head_size, int channels, int threads, int thrift>
QUERN_OUTLINED void fill_tile(uint16_t* shared, TensorType type, KvTileLayout layout, const std::byte* tile,
                              int first_channel, int tokens) {
    load_kv_tile<head_size, channels, threads, thrift>(
        type, layout, tile, first_channel, tokens, unhoisted(thread_index()),
        [&](unsigned token, unsigned run, const Words<4>& values) {
            view<Words<4>>(shared + token * (channels + 8) + 8 * run) = values;
        });
}

/// In a small batch the warps share 16 queries and divide each tile's keys. In prefill each warp takes other queries.
template <class TileUnit, int head_size, bool small_batch>
struct Attend {
    using Unit = TileUnit;
    using Sums = typename Unit::Sums;
    using Softmax = RunningSoftmax<Unit>;

    /// Others than NVIDIA give a block 64 KiB of shared memory, and fewer registers beside the sums.
    static constexpr bool roomy = Unit::kind == MatrixUnit::mma;
    static constexpr int warps = small_batch || roomy || head_size < 512 ? 4 : 2;
    static constexpr int most_threads = warps * Unit::lanes;
    static constexpr bool needs_many_registers = Unit::kind != MatrixUnit::none;
    static constexpr int queries = small_batch ? 16 : 16 * warps;
    static constexpr int warp_keys = small_batch ? page_tokens / warps : page_tokens;
    /// Where a head's outputs would not fit in registers, several blocks share it.
    static constexpr int channels = head_size == 96 ? 96 : std::min(head_size, 16 * Unit::most_sums);
    /// The channels of a tile that are in shared memory at once.
    static constexpr int step = roomy ? channels : std::min(channels, 128);
    static constexpr int parts = head_size / channels;
    static constexpr int query_stride = head_size + 8;
    static constexpr int stride = step + 8;

    struct Shared {
        uint16_t query[queries * query_stride];
        uint16_t tile[page_tokens * stride];
        float largest[warps][16];
        float sums[warps][16];
    };

    AttentionArgs attention;
    /// The launch takes the blocks of queries before this one, as many as its grid has.
    int end_block;

    QUERN_DEVICE void prefetch_tiles(const std::byte* keys) const {
        const int bytes = attention.key_layout.bytes + attention.value_layout.bytes;
        for (int offset = 128 * thread_index(); offset < bytes; offset += 128 * most_threads) prefetch(keys + offset);
    }

    QUERN_DEVICE void fill(Shared& shared, bool is_value, const std::byte* keys, int first_channel, int tokens) const {
        fill_tile<head_size, step, most_threads,
                  roomy                                              ? 1
                  : small_batch || sizeof(typename Unit::Left) == 16 ? 4
                                                                     : 8>(
            shared.tile, is_value ? attention.cache.value_type : attention.cache.key_type,
            is_value ? attention.value_layout : attention.key_layout,
            keys + (is_value ? attention.key_layout.bytes : 0), first_channel, tokens);
    }

    /// Adds the warps' results in order, leaving the whole in each.
    QUERN_DEVICE static void join_warps(Shared& shared, Softmax& softmax, Sums (&outputs)[channels / 16]) {
        static_assert(sizeof shared.tile >= sizeof(float) * 16 * channels);
        QUERN_UNROLL
        for (int side = 0; side < Unit::sides; ++side) {
            if (Unit::column(0) != 0) continue;
            shared.largest[Unit::warp()][Unit::side_row(side)] = softmax.largest[side];
            shared.sums[Unit::warp()][Unit::side_row(side)] = softmax.sums[side];
        }
        sync_block();
        float factors[Unit::sides];
        QUERN_UNROLL
        for (int side = 0; side < Unit::sides; ++side) {
            const int row = Unit::side_row(side);
            float largest = Softmax::no_score;
            for (int warp = 0; warp < warps; ++warp) largest = math::fmax(largest, shared.largest[warp][row]);
            factors[side] = exp2_fast(softmax.largest[side] - largest);
            softmax.largest[side] = largest;
            softmax.sums[side] = 0;
            for (int warp = 0; warp < warps; ++warp) {
                softmax.sums[side] += shared.sums[warp][row] * exp2_fast(shared.largest[warp][row] - largest);
            }
        }
        constexpr int quads = Unit::values / 4;
        Floats<4>* totals = &view<Floats<4>>(shared.tile) + Unit::lane();
        const auto output_at = [&](int j, int i) -> float& { return outputs[j / quads].at[j % quads * 4 + i]; };
        QUERN_ROLLED
        for (int warp = 0; warp < warps; ++warp) {
            QUERN_UNROLL
            for (int j = 0; j < channels / 16 * quads; ++j) {
                if (warp != Unit::warp()) continue;
                Floats<4>& total = totals[j * Unit::lanes];
                QUERN_UNROLL
                for (int i = 0; i < 4; ++i)
                    total.at[i] = math::fma(output_at(j, i), factors[Unit::side(i)], warp > 0 ? total.at[i] : 0);
                end_scheduling_group();
            }
            sync_block();
        }
        QUERN_UNROLL
        for (int j = 0; j < channels / 16 * quads; ++j) {
            QUERN_UNROLL
            for (int i = 0; i < 4; ++i) output_at(j, i) = totals[j * Unit::lanes].at[i];
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        const int kv_head = block_x() / parts;
        const int first_channel = block_x() % parts * channels;
        const int split = block_y();
        const QueryBlock block = QueryBlock::find(attention, end_block - 1 - block_z(), queries, split);
        if (block.count <= 0) return;

        auto& shared = view<Shared>(memory);
        const int64_t first_query = attention.query_index(kv_head, block.span.first_row) + block.first;
        copy_block<queries, head_size, most_threads>(
            shared.query, query_stride, attention.queries + first_query * head_size, head_size, block.count);
        commit_copies();
        const int warp_query = small_batch ? 0 : 16 * Unit::warp();
        const int warp_key = small_batch ? warp_keys * Unit::warp() : 0;
        Softmax softmax = block.softmax<Unit>(attention, warp_query);
        Sums outputs[channels / 16] = {};
        const std::byte* next = key_tile(attention, block.span.slot, block.first_tile, kv_head);
        if (small_batch) prefetch_tiles(next);

        for (int tile = block.first_tile; tile <= block.last_tile; tile += attention.splits) {
            const std::byte* keys = next;
            const bool more = tile + attention.splits <= block.last_tile;
            if (more) next = key_tile(attention, block.span.slot, tile + attention.splits, kv_head);
            const int tokens = block.last_token + 1 - tile * page_tokens;
            Sums scores[warp_keys / 16] = {};
            QUERN_ROLLED
            for (int first = 0; first < head_size; first += step) {
                fill(shared, false, keys, first, tokens);
                if (small_batch && more && first == 0) prefetch_tiles(next);
                await_copies<0>();
                sync_block();
                QUERN_UNROLL_BY(roomy ? 16 : 1)
                for (int k = 0; k < step; k += 16) {
                    const auto left =
                        Unit::load_left(shared.query + warp_query * query_stride + first + k, query_stride);
                    QUERN_UNROLL
                    for (int j = 0; j < warp_keys; j += 16) {
                        Unit::template multiply<Half::f16>(
                            scores[j / 16], left, Unit::load_right(shared.tile + (warp_key + j) * stride + k, stride));
                        end_scheduling_group();
                    }
                }
                sync_block();
            }

            softmax.advance(attention, tile * page_tokens + warp_key, block.at_edge(attention, tile), scores, outputs);
            typename Unit::Left weights[warp_keys / 16];
            QUERN_UNROLL
            for (int k = 0; k < warp_keys / 16; ++k) weights[k] = Unit::template as_left<Half::f16>(scores[k]);

            QUERN_UNROLL
            for (int first = 0; first < channels; first += step) {
                fill(shared, true, keys, first_channel + first, tokens);
                sync_block();
                QUERN_UNROLL
                for (int k = 0; k < warp_keys; k += 16) {
                    QUERN_UNROLL
                    for (int j = 0; j < step; j += 16) {
                        Unit::template multiply<Half::f16>(
                            outputs[(first + j) / 16], weights[k / 16],
                            Unit::load_right_transposed(shared.tile + (warp_key + k) * stride + j, stride));
                        end_scheduling_group();
                    }
                }
                sync_block();
            }
        }

        softmax.finish();
        if constexpr (small_batch) {
            join_warps(shared, softmax, outputs);
            if (Unit::warp() != warps - 1) return;
        }
        softmax.store(attention, first_query + warp_query, block.count - warp_query, split, first_channel, outputs);
    }
};

}  // namespace kernels

namespace {

template <class Kernel>
std::vector<Launch> launches_of(const char* name, const AttentionArgs& attention, double most_work) {
    constexpr bool plain = Kernel::Unit::kind == MatrixUnit::none;
    // Without a matrix unit, the same work takes about eight times as long.
    const double block_work = (plain ? 8.0 : 1.0) * 4 * Kernel::queries * attention.cache.heads *
                              attention.cache.head_size * page_tokens * attention.batch.pages_per_slot;
    const int blocks = attention.most_query_blocks(Kernel::queries);
    const int count = static_cast<int>(std::clamp<double>(std::ceil(blocks * block_work / most_work), 1, blocks));
    std::vector<Launch> launches;
    for (int i = count; i > 0; --i) {
        const auto boundary = [&](int part) { return static_cast<int>(int64_t{blocks} * part / count); };
        launches.push_back(
            launch(plain ? "attend_plain" : name, Kernel{attention, boundary(i)},
                   {attention.cache.heads * Kernel::parts, attention.splits, boundary(i) - boundary(i - 1)},
                   Kernel::most_threads, sizeof(typename Kernel::Shared)));
    }
    return launches;
}

template <int head_size>
std::vector<Launch> attend_heads(const AttentionArgs& attention, const DeviceTraits& traits, double most_work) {
    return with_unit(traits, KernelFamily::attention, [&]<class Unit>(UnitTag<Unit>) {
        // Without a matrix unit, converting a tile costs little beside multiplying it, so one kernel serves both.
        if constexpr (Unit::kind != MatrixUnit::none) {
            if (!attention.input.small_batch)
                return launches_of<kernels::Attend<Unit, head_size, false>>("attend_wide", attention, most_work);
        }
        return launches_of<kernels::Attend<Unit, head_size, true>>("attend_narrow", attention, most_work);
    });
}

}  // namespace

std::vector<Launch> attend_in_short_launches(const AttentionArgs& attention, const DeviceTraits& traits,
                                             double most_work) {
    const double device_work = most_work * traits.multiprocessors;
    switch (attention.cache.head_size) {
        case 64:
            return attend_heads<64>(attention, traits, device_work);
        case 96:
            return attend_heads<96>(attention, traits, device_work);
        case 128:
            return attend_heads<128>(attention, traits, device_work);
        case 256:
            return attend_heads<256>(attention, traits, device_work);
        case 512:
            return attend_heads<512>(attention, traits, device_work);
        default:
            throw Error("attention has no kernel for heads of " + std::to_string(attention.cache.head_size));
    }
}

Launch attend(const AttentionArgs& attention, const DeviceTraits& traits) {
    return attend_in_short_launches(attention, traits, infinity).front();
}

}  // namespace quern::gpu
