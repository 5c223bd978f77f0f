// Sparse attention: that of attend.h over a row's selected blocks, as if they were the whole sequence. Rows differ in
// their blocks, so a block of threads takes the queries of one row and one KV head.

#include "backends/gpu/kernels/attend.h"
#include "backends/gpu/selection_args.h"

namespace quern::gpu {
namespace kernels {

template <class TileUnit, bool in_integers>
struct AttendSelected : Attend<TileUnit, op::Selection::head_size, op::Selection::largest_group, in_integers> {
    using Dense = Attend<TileUnit, op::Selection::head_size, op::Selection::largest_group, in_integers>;
    using Dense::attention, Dense::step, Dense::steps, Dense::key_steps, Dense::most_threads;
    using typename Dense::Fetch, typename Dense::Softmax, typename Dense::Unit, typename Dense::Values;
    static_assert(Dense::score_tiles == 1 && Dense::score_row_warps == 1);

    struct Shared : Dense::Shared {
        /// Of each selected block, counted through the pool of pages. The last one repeats to the end of its tile.
        uint32_t places[op::Selection::most_blocks + op::page_blocks];
    };

    SelectionRows selection;

    QUERN_DEVICE void find_places(Shared& shared, int row, int slot, int tokens) const {
        const int32_t* pages = attention.batch.page_tables + int64_t{slot} * attention.batch.pages_per_slot;
        for (int i = thread_index(); i < ceil_div(tokens, page_tokens) * op::page_blocks; i += most_threads) {
            const int block = selection.of(row)[smaller(i, (tokens - 1) / op::block_tokens)];
            shared.places[i] = pages[block / op::page_blocks] * op::page_blocks + block % op::page_blocks;
        }
    }

    /// Starts on `step` channels of a tile's keys or values.
    template <bool is_value>
    QUERN_DEVICE void start(Fetch& fetched, const Shared& shared, int tile, int turn, TensorType type) const {
        const unsigned head_bytes = attention.key_layout.bytes + attention.value_layout.bytes;
        const std::byte* keys = attention.pages + block_x() * head_bytes;
        const KvPart part =
            is_value ? KvPart::of_values(attention, keys, turn * step) : KvPart::of_keys(attention, keys, turn * step);
        fetched.template gather<is_value && Values::transposed>(part.as(type), [&](unsigned token) {
            const uint32_t place = shared.places[tile * op::page_blocks + token / op::block_tokens];
            return TokenPlace{uint64_t{place / op::page_blocks} * (head_bytes * attention.cache.heads),
                              place % op::page_blocks * op::block_tokens + token % op::block_tokens};
        });
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        const int row = this->end_block - 1 - block_z();
        if (row >= attention.batch.counts->rows) return;
        const BatchSpan span = attention.batch.spans[attention.batch.rows[row].span];
        const int tokens = selection.tokens_seen_by(span.past + row - span.first_row);
        const int last_tile = (tokens - 1) / page_tokens;
        if (block_y() > last_tile) return;

        const int64_t first_query = attention.query_index(block_x(), row);
        this->start_queries(view<Shared>(memory), first_query, attention.group);
        find_places(view<Shared>(memory), row, span.slot, tokens);
        Softmax softmaxes[1] = {};
        QUERN_UNROLL
        for (int side = 0; side < Unit::sides; ++side) {
            softmaxes[0].tokens[side] = tokens - 1;
            softmaxes[0].largest[side] = Softmax::no_score;
        }
        typename Dense::Outputs outputs[steps] = {};
        sync_block();
        Fetch fetched;
        start<false>(fetched, view<Shared>(memory), block_y(), 0, attention.cache.key_type);
        await_copies<0>();

        QUERN_ROLLED
        for (int tile = block_y(); tile <= last_tile; tile += attention.splits) {
            auto& shared = view<Shared>(memory + 16 * Unit::unhoisted_by(0U, tile));
            const int warp = Unit::unhoisted_by(Unit::warp(), tile);
            const TensorType key_type = Unit::unhoisted_by(attention.cache.key_type, tile);
            const TensorType value_type = Unit::unhoisted_by(attention.cache.value_type, tile);
            typename Unit::Sums scores[1][1] = {};
            QUERN_ROLLED
            for (int turn = 0; turn < key_steps; ++turn) {
                if (turn > 0) sync_shared();
                store_keys(fetched, key_type, shared.keys);
                if (turn + 1 < key_steps) {
                    start<false>(fetched, shared, tile, turn + 1, key_type);
                } else {
                    start<true>(fetched, shared, tile, 0, value_type);
                }
                sync_shared();
                Dense::add_scores(shared, turn * step, scores);
            }
            this->share_largest(shared, softmaxes[0], warp, 0, tile * page_tokens + 16 * warp, tile == last_tile,
                                scores[0]);
            sync_shared();
            this->share_weights(shared, softmaxes[0], warp, 0, scores[0]);
            QUERN_UNROLL_BY(Dense::unrolled_steps)
            for (int turn = 0; turn < steps; ++turn) {
                shared.values.store(fetched, value_type, tokens - tile * page_tokens);
                if (turn + 1 < steps) {
                    start<true>(fetched, shared, tile, turn + 1, value_type);
                } else {
                    start<false>(fetched, shared, smaller(tile + attention.splits, last_tile), 0, key_type);
                }
                sync_shared();
                if (turn == 0) Dense::rescale(shared, outputs);
                Dense::add_values_in_turn(shared, turn, outputs);
                sync_shared();
            }
        }
        this->store(view<Shared>(memory), softmaxes, outputs, first_query, attention.group);
    }
};

}  // namespace kernels

namespace {

template <class Kernel>
std::vector<Launch> launches_of(const AttentionArgs& attention, const SelectionRows& selection,
                                const DeviceTraits& traits) {
    std::vector<Launch> launches;
    for (const QueryBlocks& rows : cut_selected_rows(attention, selection, Kernel::Unit::kind == MatrixUnit::none,
                                                     traits.most_work_in_launch * traits.multiprocessors)) {
        launches.push_back(launch("attend_selected", Kernel{{attention, rows.end}, selection},
                                  {attention.cache.heads, attention.splits, rows.count}, Kernel::most_threads,
                                  sizeof(typename Kernel::Shared)));
    }
    return launches;
}

}  // namespace

std::vector<Launch> attend_selected(const AttentionArgs& attention, const SelectionRows& selection,
                                    const DeviceTraits& traits) {
    return with_unit(traits, KernelFamily::attention, [&]<class Unit>(UnitTag<Unit>) {
        if constexpr (has_integer_scores(Unit::kind, op::Selection::head_size)) {
            if (kernels::suits_integer_scores(attention.cache.key_type))
                return launches_of<kernels::AttendSelected<Unit, true>>(attention, selection, traits);
        }
        return launches_of<kernels::AttendSelected<Unit, false>>(attention, selection, traits);
    });
}

}  // namespace quern::gpu
