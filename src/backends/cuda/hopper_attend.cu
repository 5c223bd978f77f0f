// Prefill attention on Hopper. One warp group brings key and value tiles in f16, and two others, with 64 queries
// each, multiply. While one of those works on its softmax, the other keeps the matrix units busy. A group has no
// registers for a head of 512, so there both take the same queries, and each makes half of the channels.

#include "backends/cuda/hopper.cuh"
#include "backends/cuda/special_kernels.h"
#include "backends/gpu/kernels/kv_fetch.h"
#include "backends/gpu/kernels/softmax.h"

namespace quern::gpu {
namespace kernels {

template <int head_size>
struct HopperAttend {
    static constexpr int most_threads = 3 * hopper::group_threads;
    static constexpr int queries = hopper_attention_queries(head_size);
    /// A tile passes through shared memory in parts of this many channels.
    static constexpr int channels = std::min(head_size, 256);
    static constexpr int parts = head_size / channels;
    static constexpr int slab_runs = 64 * 8;
    static constexpr int part_runs = channels / 64 * slab_runs;
    /// A tile's keys and then its values take their turns in the ring.
    static constexpr int ring_size = 4;

    struct Shared {
        /// For each group, or for each part.
        Words<4> query[2][part_runs];
        Words<4> ring[ring_size][part_runs];
        hopper::Barrier filled[ring_size];
        hopper::Barrier drained[ring_size];
    };

    AttentionArgs attention;
    int blocks;

    QUERN_DEVICE static unsigned place(unsigned row, unsigned run) {
        return run / 8 * slab_runs + hopper::swizzled_run(row, run % 8);
    }

    /// Tiles past the block's last give that one.
    QUERN_DEVICE const std::byte* find_keys(const QueryBlock& block, int tile) const {
        return key_tile(attention, block.span.slot, smaller(tile, block.last_tile), block_x());
    }

    /// Tiles in f16 need not pass through registers. A part is announced once the next is on its way.
    QUERN_DEVICE void copy_tiles(const QueryBlock& block, Shared& shared) const {
        constexpr int row_runs = channels / 8;
        constexpr int pass_tokens = hopper::group_threads / row_runs;
        const unsigned first_token = thread_index() / row_runs;
        const unsigned run = thread_index() % row_runs;
        const auto announce = [&](unsigned turn) {
            hopper::publish_shared();
            shared.filled[turn % ring_size].arrive();
        };
        const std::byte* next = find_keys(block, block.first_tile);
        unsigned turn = 0;
        for (int tile = block.first_tile; tile <= block.last_tile; tile += attention.splits) {
            const Words<4>* keys = &view<Words<4>>(next) + first_token * (head_size / 8) + run;
            next = find_keys(block, tile + attention.splits);
            const int present = block.last_token + 1 - tile * page_tokens - static_cast<int>(first_token);
            QUERN_ROLLED
            for (int step = 0; step < 2 * parts; ++step, ++turn) {
                const Words<4>* source = keys + step / parts * page_tokens * (head_size / 8) + step % parts * row_runs;
                shared.drained[turn % ring_size].await(static_cast<int>(turn / ring_size) - 1);
                QUERN_UNROLL
                for (int token = 0; token < page_tokens; token += pass_tokens) {
                    copy_async(&shared.ring[turn % ring_size][place(first_token + token, run)],
                               source + token * (head_size / 8), token < present);
                }
                commit_copies();
                await_copies<1>();
                if (turn > 0) announce(turn - 1);
            }
        }
        await_copies<0>();
        announce(turn - 1);
    }

    QUERN_DEVICE void convert_tiles(const QueryBlock& block, Shared& shared) const {
        const int head_bytes = attention.key_layout.bytes + attention.value_layout.bytes;
        const std::byte* current = find_keys(block, block.first_tile);
        const std::byte* next = find_keys(block, block.first_tile + attention.splits);
        const auto part_of = [&](const std::byte* keys, int step) {
            const int channel = step % parts * channels;
            return step < parts ? KvPart::of_keys(attention, keys, channel)
                                : KvPart::of_values(attention, keys, channel);
        };
        KvFetch<hopper::Unit, head_size, channels, hopper::group_threads> fetched;
        fetched.start(part_of(current, 0));
        unsigned turn = 0;
        for (int tile = block.first_tile; tile <= block.last_tile; tile += attention.splits) {
            if (thread_index() == 0) hopper::prefetch_bulk(next, head_bytes);
            const std::byte* later = find_keys(block, tile + 2 * attention.splits);
            QUERN_ROLLED
            for (int step = 0; step < 2 * parts; ++step, ++turn) {
                const TensorType type = step < parts ? attention.cache.key_type : attention.cache.value_type;
                const bool is_last = step == 2 * parts - 1;
                Words<4>* runs = shared.ring[turn % ring_size];
                shared.drained[turn % ring_size].await(static_cast<int>(turn / ring_size) - 1);
                fetched.convert(
                    type, block.last_token + 1 - tile * page_tokens,
                    [&](unsigned token, unsigned run, const Words<4>& values) { runs[place(token, run)] = values; });
                hopper::publish_shared();
                shared.filled[turn % ring_size].arrive();
                fetched.start(part_of(is_last ? next : current, is_last ? 0 : step + 1));
            }
            current = next;
            next = later;
        }
    }

    QUERN_DEVICE void consume(const QueryBlock& block, Shared& shared, int64_t first_query) const {
        const int group = warp_index() / 4 - 1;
        const int warp_query = 16 * (warp_index() - 4) % queries;
        const int value_part = parts == 1 ? 0 : group;
        const auto await_part = [&](unsigned turn, int slab_bytes) {
            shared.filled[turn % ring_size].await(static_cast<int>(turn / ring_size));
            return hopper::describe(shared.ring[turn % ring_size], slab_bytes);
        };
        const auto release_parts = [&](unsigned turn) {
            if (lane_index() < parts) shared.drained[(turn + lane_index()) % ring_size].arrive();
        };
        auto softmax = block.softmax<hopper::Unit>(attention, warp_query);
        hopper::Sums outputs[channels / 16] = {};
        hopper::Sums scores[4] = {};
        unsigned turn = 0;
        for (int tile = block.first_tile; tile <= block.last_tile; tile += attention.splits, turn += 2 * parts) {
            QUERN_UNROLL
            for (int part = 0; part < parts; ++part) {
                const uint64_t query = hopper::describe(shared.query[parts == 1 ? group : part]);
                const uint64_t keys = await_part(turn + part, 16);
                hopper::begin_products();
                if (part == 0) hopper::multiply_shared_f16<false>(scores, query, keys);
                QUERN_UNROLL
                for (int k = part == 0 ? 1 : 0; k < channels / 16; ++k) {
                    const int offset = k / 4 * slab_runs + k % 4 * 2;
                    hopper::multiply_shared_f16<true>(scores, query + offset, keys + offset);
                }
                hopper::commit_products();
            }
            hopper::await_products<0>();
            hopper::pin(scores);
            release_parts(turn);

            softmax.advance(attention, tile * page_tokens, block.at_edge(attention, tile), scores, outputs);
            Words<4> weights[4];
            QUERN_UNROLL
            for (int k = 0; k < 4; ++k) weights[k] = hopper::Unit::as_left<Half::f16>(scores[k]);

            const uint64_t values = await_part(turn + parts + value_part, slab_runs * sizeof(Words<4>));
            hopper::pin(outputs);
            hopper::begin_products();
            QUERN_UNROLL
            for (int k = 0; k < 4; ++k) {
                constexpr int width = std::min(channels, 128);
                QUERN_UNROLL
                for (int j = 0; j < channels / width; ++j) {
                    hopper::multiply_transposed_f16<width>(&outputs[8 * j], weights[k],
                                                           values + 2 * j * slab_runs + k * 16 * 8);
                }
            }
            hopper::commit_products();
            hopper::await_products<0>();
            hopper::pin(outputs);
            // Releasing the other group's part before it is filled could count towards its last use.
            if (parts == 2) await_part(turn + parts + 1, 16);
            release_parts(turn + parts);
        }
        softmax.finish();
        softmax.store(attention, first_query + warp_query, block.count - warp_query, block_y(), outputs,
                      value_part * channels);
    }

    QUERN_DEVICE void operator()([[maybe_unused]] std::byte* memory) const {
#if QUERN_HOPPER
        const QueryBlock block = QueryBlock::find(attention, blocks - 1 - block_z(), queries, block_y());
        if (block.count <= 0) return;
        auto& shared = view<Shared>(memory);
        if (thread_index() < ring_size) {
            shared.filled[thread_index()].initialise(hopper::group_threads);
            shared.drained[thread_index()].initialise(8);
        }
        const int64_t first_query = attention.query_index(block_x(), block.span.first_row) + block.first;
        for (int i = thread_index(); i < 2 * part_runs; i += most_threads) {
            const int query = i / (head_size / 8);
            const int run = i % (head_size / 8);
            const bool present = query < block.count;
            copy_async(&shared.query[query / 64 + run / (channels / 8)][place(query % 64, run % (channels / 8))],
                       attention.queries + first_query * head_size + (present ? 8 * i : 0), present);
        }
        commit_copies();
        await_copies<0>();
        hopper::publish_shared();
        sync_block();
        if (thread_index() < hopper::group_threads) {
            hopper::shrink_registers<104>();
            if (attention.cache.key_type == TensorType::f16 && attention.cache.value_type == TensorType::f16) {
                copy_tiles(block, shared);
            } else {
                convert_tiles(block, shared);
            }
        } else {
            hopper::grow_registers<200>();
            consume(block, shared, first_query);
        }
#endif
    }
};

}  // namespace kernels

Launch hopper_attend(const AttentionArgs& attention) {
    const int head_size = attention.cache.head_size;
    const int blocks = attention.most_query_blocks(hopper_attention_queries(head_size));
    const auto launch_as = [&]<class Kernel>(const Kernel& kernel) {
        return launch("hopper_attend", kernel, {attention.cache.heads, attention.splits, blocks}, Kernel::most_threads,
                      sizeof(typename Kernel::Shared));
    };
    if (head_size == 64) return launch_as(kernels::HopperAttend<64>{attention, blocks});
    if (head_size == 128) return launch_as(kernels::HopperAttend<128>{attention, blocks});
    if (head_size == 256) return launch_as(kernels::HopperAttend<256>{attention, blocks});
    return launch_as(kernels::HopperAttend<512>{attention, blocks});
}

}  // namespace quern::gpu
