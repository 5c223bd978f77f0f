#pragma once

#include <algorithm>
#include <numeric>

#include "backends/gpu/kernels/attend_integers.h"
#include "backends/gpu/kernels/kv_fetch.h"
#include "backends/gpu/kernels/softmax.h"

/// Flash attention straight from the cache. A block takes some queries of one KV head and the key tiles of one split.
/// It converts each tile to f16 in shared memory once, for all those queries, while the next is on its way.
/// With `in_integers`, only the values are converted, and the keys stay as codes (attend_integers.h).
///
/// For the scores, the warps divide a tile's keys; for the outputs, its channels. No sum's order depends on how many
/// queries or warps a block has, so a generated row gets the same bits from every size of block.
namespace quern::gpu::kernels {

template <class TileUnit, int head_size, int block_queries, bool in_integers = false>
struct Attend {
    using Unit = TileUnit;
    using Sums = typename Unit::Sums;
    using Softmax = RunningSoftmax<Unit>;

    static constexpr int queries = block_queries;
    static constexpr int query_tiles = queries / 16;
    static constexpr int key_warps = page_tokens / 16;
    /// NVIDIA's have the registers for 32 queries in four warps, and two such blocks hide each other's waits. Intel's
    /// have half as many lanes, so its large blocks need twice the warps.
    static constexpr int warps = Unit::kind == MatrixUnit::dpas && queries * head_size >= 64 * 256 ? 4 * key_warps
                                 : queries <= (Unit::kind == MatrixUnit::mma ? 32 : 16) && head_size < 512
                                     ? key_warps
                                     : 2 * key_warps;
    static constexpr int most_threads = warps * Unit::lanes;
    static constexpr bool needs_many_registers = true;

    /// The channels of a tile that are in shared memory at once. NVIDIA's blocks, and Intel's largest, have more than
    /// 64 KiB of it.
    static constexpr int step = std::min(head_size, Unit::kind == MatrixUnit::mma || queries == 128 ? 256 : 128);
    static constexpr int steps = head_size / step;
    /// Codes take half the room, and come all at once.
    static constexpr int key_steps = in_integers ? 1 : steps;
    /// The values' last step fetches the next codes. In a rolled loop those would hold registers in every step.
    static constexpr int unrolled_steps = in_integers ? steps : 1;

    // A warp's tiles of scores lie one below the other.
    static constexpr int score_row_warps = warps / key_warps;
    static constexpr int score_tiles = ceil_div(query_tiles, score_row_warps);
    // Its tiles of outputs are tall, and with 16 warps two wide, which takes fewer loads.
    static constexpr int channel_warps = std::gcd(std::min(warps, 8), step / 16);
    static constexpr int channel_tiles = step / 16 / channel_warps;
    static constexpr int output_row_warps = warps / channel_warps;
    static constexpr int output_tiles = ceil_div(query_tiles, output_row_warps);
    using Outputs = Sums[output_tiles][channel_tiles];

    using Fetch = std::conditional_t<in_integers, CodeFetch<Unit, head_size, step, most_threads>,
                                     KvFetch<Unit, head_size, step, most_threads>>;
    using Keys = std::conditional_t<in_integers, KeyCodes<Unit, head_size>, SharedMatrix<Unit, page_tokens, step>>;
    using Values = SharedValues<Unit, page_tokens, step>;
    static constexpr int query_stride = head_size + 8;
    static constexpr int weight_stride = page_tokens + 8;
    using Queries =
        std::conditional_t<in_integers, QueryCodes<Unit, head_size, queries>, uint16_t[queries * query_stride]>;

    struct Shared {
        alignas(16) Queries query;
        union {
            Keys keys;
            Values values;
        };
        uint16_t weights[queries * weight_stride];
        /// From each warp that has some of a query's keys: its largest score, and in the end its sum of weights.
        Floats<key_warps> parts[queries];
        /// What a query's outputs so far must be multiplied by.
        float factors[queries];
    };

    AttentionArgs attention;
    /// The launch takes the blocks of queries before this one, as many as its grid has.
    int end_block;

    QUERN_DEVICE static int key_warp(int warp = Unit::warp()) { return warp % key_warps; }
    QUERN_DEVICE static int score_row(int i, int warp = Unit::warp()) {
        return 16 * (i * score_row_warps + warp / key_warps);
    }
    QUERN_DEVICE static int output_row(int i) { return 16 * (i * output_row_warps + Unit::warp() / channel_warps); }
    QUERN_DEVICE static int output_channel(int j) { return 16 * (Unit::warp() % channel_warps * channel_tiles + j); }
    // Where the tiles do not go evenly among the warps, some have one fewer.
    QUERN_DEVICE static bool has_scores(int i) { return query_tiles % score_row_warps == 0 || score_row(i) < queries; }
    QUERN_DEVICE static bool has_outputs(int i) {
        return query_tiles % output_row_warps == 0 || output_row(i) < queries;
    }

    /// The queries are in shared memory after await_copies and a barrier.
    QUERN_DEVICE void start_queries(Shared& shared, int64_t first_query, int count) const {
        const uint16_t* rows = attention.queries + first_query * head_size;
        if constexpr (in_integers) {
            shared.query.template load<most_threads>(rows, count, attention.cache.key_type);
        } else {
            copy_block<queries, head_size, most_threads>(shared.query, query_stride, rows, head_size, count);
            commit_copies();
        }
    }

    QUERN_DEVICE static void add_scores(Shared& shared, int first_channel, Sums (&scores)[score_tiles][1]) {
        if constexpr (in_integers) {
            static_assert(query_tiles % score_row_warps == 0 || score_tiles == 1);
            // Intel's compiler reads the keys' scales once for all lanes if it knows that they share the address.
            const int first_key = same_in_warp(16 * key_warp()) & (page_tokens - 16);
            if (has_scores(0))
                integer_scores(shared.query, shared.keys, score_row(0), 16 * score_row_warps, first_key, scores);
        } else {
            add_f16_scores(shared, first_channel, scores);
        }
    }

    QUERN_DEVICE static void add_f16_scores(Shared& shared, int first_channel, Sums (&scores)[score_tiles][1]) {
        QUERN_UNROLL_BY(Unit::kind == MatrixUnit::none ? 1 : 16)
        for (int k = 0; k < step; k += 16) {
            const auto keys = shared.keys.right(16 * key_warp(), k);
            QUERN_UNROLL
            for (int i = 0; i < score_tiles; ++i) {
                if (!has_scores(i)) continue;
                const uint16_t* rows = shared.query + score_row(i) * query_stride + first_channel + k;
                Unit::template multiply<Half::f16>(scores[i][0], Unit::load_left(rows, query_stride), keys);
            }
            if (k % 32 == 16) end_scheduling_group();
        }
    }

    QUERN_DEVICE void share_largest(Shared& shared, const Softmax& softmax, int warp, int first_row, int first_key,
                                    bool at_edge, Sums (&scores)[1]) const {
        softmax.cap_and_mask(attention, first_key, at_edge, scores);
        QUERN_UNROLL
        for (int side = 0; side < Unit::sides; ++side) {
            const float largest = Softmax::largest_of(scores, side);
            if (Unit::column(0) == 0) shared.parts[first_row + Unit::side_row(side)].at[key_warp(warp)] = largest;
        }
    }

    QUERN_DEVICE void share_weights(Shared& shared, Softmax& softmax, int warp, int first_row,
                                    Sums (&scores)[1]) const {
        QUERN_UNROLL
        for (int side = 0; side < Unit::sides; ++side) {
            const int row = first_row + Unit::side_row(side);
            const Floats<key_warps> parts = shared.parts[row];
            const float largest =
                math::fmax(math::fmax(parts.at[0], parts.at[1]), math::fmax(parts.at[2], parts.at[3]));
            const float factor = softmax.weigh(attention, side, largest, scores);
            if (key_warp(warp) == 0 && Unit::column(0) == 0) shared.factors[row] = factor;
        }
        QUERN_UNROLL
        for (int first = 0; first < Unit::values; first += Unit::run) {
            Floats<Unit::run> weights;
            QUERN_UNROLL
            for (int i = 0; i < Unit::run; ++i) weights.at[i] = scores[0].at[first + i];
            uint16_t* row = shared.weights + (first_row + Unit::row(first)) * weight_stride;
            view<Words<Unit::run / 2>>(row + 16 * key_warp(warp) + Unit::column(first)) = narrow<Half::f16>(weights);
        }
    }

    QUERN_DEVICE static void rescale(const Shared& shared, Outputs (&outputs)[steps]) {
        float factors[output_tiles][Unit::sides];
        bool changed = false;
        QUERN_UNROLL
        for (int i = 0; i < output_tiles * Unit::sides; ++i) {
            float& factor = factors[i / Unit::sides][i % Unit::sides];
            const int row = has_outputs(i / Unit::sides) ? output_row(i / Unit::sides) : 0;
            factor = shared.factors[row + Unit::side_row(i % Unit::sides)];
            changed |= factor != 1;
        }
        // Deep in a context the largest score seldom changes.
        if (!changed) return;
        QUERN_UNROLL
        for (int tile = 0; tile < steps * output_tiles * channel_tiles; ++tile) {
            const int i = tile / channel_tiles % output_tiles;
            Sums& sums = outputs[tile / channel_tiles / output_tiles][i][tile % channel_tiles];
            QUERN_UNROLL
            for (int k = 0; k < Unit::values; ++k) sums.at[k] *= factors[i][Unit::side(k)];
        }
    }

    QUERN_DEVICE static void add_values(Shared& shared, Outputs& outputs) {
        QUERN_UNROLL_BY(Unit::kind == MatrixUnit::none ? 1 : 4)
        for (int k = 0; k < page_tokens; k += 16) {
            typename Unit::Right values[channel_tiles];
            QUERN_UNROLL
            for (int j = 0; j < channel_tiles; ++j) values[j] = shared.values.right(k, output_channel(j));
            QUERN_UNROLL
            for (int i = 0; i < output_tiles; ++i) {
                if (!has_outputs(i)) continue;
                const auto weights = Unit::load_left(shared.weights + output_row(i) * weight_stride + k, weight_stride);
                QUERN_UNROLL
                for (int j = 0; j < channel_tiles; ++j)
                    Unit::template multiply<Half::f16>(outputs[i][j], weights, values[j]);
            }
            end_scheduling_group();
        }
    }

    /// Sums stay in registers only if their index is a constant. In a loop, Intel's compiler would put `turn` in its
    /// place.
    template <int index = 0>
    QUERN_DEVICE static void add_values_in_turn(Shared& shared, int turn, Outputs (&outputs)[steps]) {
        if constexpr (index + 1 < steps) {
            if (turn != index) return add_values_in_turn<index + 1>(shared, turn, outputs);
        }
        add_values(shared, outputs[index]);
    }

    QUERN_DEVICE void store(Shared& shared, Softmax (&softmaxes)[score_tiles], const Outputs (&outputs)[steps],
                            int64_t first_query, int count) const {
        const auto partial = [&](int row) { return (first_query + row) * attention.splits + block_y(); };
        QUERN_UNROLL
        for (int i = 0; i < score_tiles; ++i) {
            softmaxes[i].finish();
            QUERN_UNROLL
            for (int side = 0; side < Unit::sides; ++side) {
                if (!has_scores(i) || Unit::column(0) != 0) continue;
                shared.parts[score_row(i) + Unit::side_row(side)].at[key_warp()] = softmaxes[i].sums[side];
                if (key_warp() == 0) shared.factors[score_row(i) + Unit::side_row(side)] = softmaxes[i].largest[side];
            }
        }
        sync_shared();
        if (thread_index() < count) {
            const Floats<key_warps> sums = shared.parts[thread_index()];
            view<Floats<2>>(attention.weights + 2 * partial(thread_index())) = {
                {shared.factors[thread_index()], (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3])}};
        }
        QUERN_UNROLL
        for (int run = 0; run < output_tiles * Unit::values; run += Unit::run) {
            const int i = run / Unit::values;
            const int first = run % Unit::values;
            const int row = output_row(i) + Unit::row(first);
            if (row >= count) continue;
            float* results = attention.partials + partial(row) * head_size + Unit::column(first);
            QUERN_UNROLL
            for (int tile = 0; tile < steps * channel_tiles; ++tile) {
                Floats<Unit::run> values;
                QUERN_UNROLL
                for (int k = 0; k < Unit::run; ++k)
                    values.at[k] = outputs[tile / channel_tiles][i][tile % channel_tiles].at[first + k];
                view<Floats<Unit::run>>(results + tile / channel_tiles * step + output_channel(tile % channel_tiles)) =
                    values;
            }
        }
    }

    QUERN_DEVICE void prefetch_tiles(const std::byte* keys) const {
        const int bytes = attention.key_layout.bytes + attention.value_layout.bytes;
        QUERN_ROLLED
        for (int offset = 128 * thread_index(); offset < bytes; offset += 128 * most_threads) prefetch(keys + offset);
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        const int kv_head = block_x();
        const QueryBlock block = QueryBlock::find(attention, end_block - 1 - block_z(), queries, block_y());
        if (block.count <= 0) return;

        const int64_t first_query = attention.query_index(kv_head, block.span.first_row) + block.first;
        start_queries(view<Shared>(memory), first_query, block.count);
        Softmax softmaxes[score_tiles];
        QUERN_UNROLL
        for (int i = 0; i < score_tiles; ++i) softmaxes[i] = block.softmax<Unit>(attention, score_row(i));
        Outputs outputs[steps] = {};

        const auto find = [&](int tile) {
            return key_tile(attention, block.span.slot, tile <= block.last_tile ? tile : block.first_tile, kv_head);
        };
        const std::byte* keys = find(block.first_tile);
        const std::byte* next = find(block.first_tile + attention.splits);
        // A small batch is the only reader of a tile, which therefore comes all the way from memory.
        if (attention.input.small_batch) prefetch_tiles(keys);
        Fetch fetched;
        fetched.start(KvPart::of_keys(attention, keys));
        await_copies<0>();

        QUERN_ROLLED
        for (int tile = block.first_tile; tile <= block.last_tile; tile += attention.splits) {
            auto& shared = view<Shared>(memory + 16 * Unit::unhoisted_by(0U, tile));
            const int warp = Unit::unhoisted_by(Unit::warp(), tile);
            const TensorType key_type = Unit::unhoisted_by(attention.cache.key_type, tile);
            const TensorType value_type = Unit::unhoisted_by(attention.cache.value_type, tile);
            const std::byte* after_next = find(tile + 2 * attention.splits);
            if (attention.input.small_batch && tile + attention.splits <= block.last_tile) prefetch_tiles(next);
            const int tokens = block.last_token + 1 - tile * page_tokens;
            Sums scores[score_tiles][1] = {};
            QUERN_ROLLED
            for (int turn = 0; turn < key_steps; ++turn) {
                if (turn > 0) sync_shared();
                store_keys(fetched, key_type, shared.keys);
                if (turn + 1 < key_steps) {
                    fetched.start(KvPart::of_keys(attention, keys, (turn + 1) * step).as(key_type));
                } else {
                    Values::start(fetched, KvPart::of_values(attention, keys).as(value_type));
                }
                sync_shared();
                add_scores(shared, turn * step, scores);
            }
            QUERN_UNROLL
            for (int i = 0; i < score_tiles; ++i) {
                if (!has_scores(i)) continue;
                share_largest(shared, softmaxes[i], warp, score_row(i, warp), tile * page_tokens + 16 * key_warp(warp),
                              block.at_edge(attention, tile), scores[i]);
            }
            sync_shared();
            QUERN_UNROLL
            for (int i = 0; i < score_tiles; ++i) {
                if (has_scores(i)) share_weights(shared, softmaxes[i], warp, score_row(i, warp), scores[i]);
            }
            QUERN_UNROLL_BY(unrolled_steps)
            for (int turn = 0; turn < steps; ++turn) {
                shared.values.store(fetched, value_type, tokens);
                if (turn + 1 < steps) {
                    Values::start(fetched, KvPart::of_values(attention, keys, (turn + 1) * step).as(value_type));
                } else {
                    fetched.start(KvPart::of_keys(attention, next).as(key_type));
                }
                sync_shared();
                if (turn == 0) rescale(shared, outputs);
                add_values_in_turn(shared, turn, outputs);
                sync_shared();
            }
            keys = next;
            next = after_next;
        }
        store(view<Shared>(memory), softmaxes, outputs, first_query, block.count);
    }
};

}  // namespace quern::gpu::kernels
