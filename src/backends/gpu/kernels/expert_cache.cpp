// The cache of experts: see device/expert_cache.h.

#include "backends/gpu/expert_cache_args.h"
#include "backends/gpu/kernels/expert_copy.h"
#include "backends/gpu/kernels/norms.h"

namespace quern::gpu {
namespace kernels {

/// One block. Each thread looks after every 256th expert and slot.
struct LookUpExperts {
    static constexpr int most_slots = op::ExpertCache::most_slots;
    /// A slot's rank is its age and then its number. With this limit on the age, a float holds that exactly.
    static constexpr uint32_t greatest_age = (1 << 24) / most_slots - 1;
    static constexpr int unneeded = 0, needed = 1, used = 2;

    struct Shared {
        float ranks[most_slots];  ///< -1 for a slot that the batch needs
        int needs[op::max_experts];
        int slots[op::max_experts];  ///< -1 for a missing expert, and 0 for one that is not needed
        float scratch[warp_lanes];
    };

    ExpertLookup args;

    QUERN_DEVICE void mark_needs(Shared& shared, int first_row, int need) const {
        const int stride = args.choices.used + 1;
        const int pairs = args.batch.counts->rows * stride;
        for (int pair = first_row * stride + thread_index(); pair < pairs; pair += row_threads) {
            if (pair % stride != args.choices.used) shared.needs[args.choices.table[pair].expert] = need;
        }
        sync_block();
    }

    /// Gives each missing expert the slot of highest rank that is left, and returns their number.
    QUERN_DEVICE int assign_slots(Shared& shared) const {
        for (int count = 0;; ++count) {
            int own_expert = -1;
            for (int i = thread_index(); i < args.experts; i += row_threads)
                own_expert = shared.slots[i] < 0 ? i : own_expert;
            const auto expert = static_cast<int>(max_block(static_cast<float>(own_expert), shared.scratch));
            if (expert < 0) return count;
            float own_rank = -1;
            for (int i = thread_index(); i < args.slot_count; i += row_threads)
                own_rank = math::fmax(own_rank, shared.ranks[i]);
            const int slot = static_cast<int>(max_block(own_rank, shared.scratch)) % most_slots;
            if (slot % row_threads == thread_index()) shared.ranks[slot] = -1;
            if (expert == own_expert) {
                shared.slots[expert] = slot;
                args.moves[2 * count] = expert;
                args.moves[2 * count + 1] = slot;
            }
        }
    }

    QUERN_DEVICE void renumber(const Shared& shared) const {
        for (int i = thread_index(); i < args.expert_block_count; i += row_threads)
            args.expert_blocks[i].expert = shared.slots[args.expert_blocks[i].expert];
        if (args.slot_choices == nullptr) return;
        const int stride = args.choices.used + 1;
        for (int pair = thread_index(); pair < args.batch.counts->rows * stride; pair += row_threads) {
            const op::Choice choice = args.choices.table[pair];
            args.slot_choices[pair] = {pair % stride == args.choices.used ? 0 : shared.slots[choice.expert],
                                       choice.weight};
        }
    }

    QUERN_DEVICE void operator()(std::byte* memory) const {
        auto& shared = view<Shared>(memory);
        const uint32_t step = args.header->step + (args.starts_step() ? 1 : 0);
        QUERN_UNROLL_BY(8)
        for (int i = thread_index(); i < args.slot_count; i += row_threads)
            shared.ranks[i] = static_cast<float>(smaller(step - args.uses[i], greatest_age) * most_slots + i);
        for (int i = thread_index(); i < args.experts; i += row_threads) {
            shared.needs[i] = unneeded;
            shared.slots[i] = args.slots[args.first_key + i];
        }
        sync_block();
        const int first_using_row = larger(args.batch.counts->rows - args.using_rows, 0);
        if (first_using_row > 0) mark_needs(shared, 0, needed);
        mark_needs(shared, first_using_row, used);

        float own_hits = 0;
        for (int i = thread_index(); i < args.experts; i += row_threads) {
            if (shared.needs[i] == unneeded) {
                shared.slots[i] = 0;
            } else if (shared.slots[i] >= 0) {
                shared.ranks[shared.slots[i]] = -1;
                ++own_hits;
            }
        }
        const auto hits = static_cast<int>(sum_block(own_hits, shared.scratch));
        const int misses = assign_slots(shared);
        sync_block();

        for (int i = thread_index(); i < misses; i += row_threads) {
            const int slot = args.moves[2 * i + 1];
            args.slots[args.keys[slot]] = -1;
            args.keys[slot] = args.first_key + args.moves[2 * i];
        }
        for (int i = thread_index(); i < args.experts; i += row_threads) {
            if (shared.needs[i] == used) args.uses[shared.slots[i]] = step;
        }
        renumber(shared);
        if (thread_index() > 0) return;
        args.header->step = step;
        args.header->move_count = misses;
        if (!args.counts_hits()) return;
        args.header->counts.hits += hits;
        args.header->counts.misses += misses;
    }
};

/// A row of blocks takes a part.
struct CopyExperts {
    ExpertCopy args;
    int blocks;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        CopiedPart part = args.parts[0];
        // Constant indices keep the arguments out of private memory.
        QUERN_UNROLL
        for (int i = 1; i < op::ExpertCache::part_count; ++i) {
            if (i == block_y()) part = args.parts[i];
        }
        if (args.fetches()) return fetch_part(part, args.missed, blocks);
        copy_part(part, args.experts, blocks, [&](int i) { return ExpertMove{args.slots[i], i}; });
    }
};

}  // namespace kernels

Launch look_up_experts(const ExpertLookup& lookup) {
    return launch("look_up_experts", kernels::LookUpExperts{lookup}, {1}, kernels::row_threads,
                  sizeof(kernels::LookUpExperts::Shared));
}

Launch copy_experts(const ExpertCopy& copy, const DeviceTraits& traits) {
    return launch(copy.name(), kernels::CopyExperts{copy, traits.multiprocessors},
                  {traits.multiprocessors, copy.part_count}, kernels::row_threads);
}

}  // namespace quern::gpu
