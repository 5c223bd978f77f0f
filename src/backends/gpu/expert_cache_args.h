#pragma once

#include "backends/gpu/kernels.h"
#include "device/expert_cache.h"

/// The arguments of the two kernels behind device/expert_cache.h.
namespace quern::gpu {

/// Finds the batch's experts in a cache, and gives slots to those that are missing. It takes those slots from their
/// experts, but only the last copy hands them to the new ones, so a step that fails in between leaves nothing wrong.
struct ExpertLookup {
    Batch batch;
    ChoiceRange choices;
    int32_t experts = 0;
    int32_t slot_count = 0;
    int32_t first_key = 0;
    /// So many of the batch's last rows count as using their experts.
    int32_t using_rows = 0;
    // As in ExpertCacheHeader.
    ExpertCacheHeader* header = nullptr;
    int32_t* slots = nullptr;
    int32_t* keys = nullptr;
    uint32_t* uses = nullptr;
    int32_t* moves = nullptr;
    /// For a small batch: gets the choices, with slots in place of experts.
    op::Choice* slot_choices = nullptr;
    /// For a grouped product: their experts become slots.
    ExpertBlock* expert_blocks = nullptr;
    int32_t expert_block_count = 0;

    constexpr bool counts_hits() const { return batch.shape.kind == RowKind::generated; }
    /// The first layer of the cache starts a step.
    constexpr bool starts_step() const { return first_key == 0; }
};

/// With `missed`, it copies each missing expert to its slot. Without, it copies out of the cache: each of `experts`
/// experts that has one of `slots` goes to its place in a stack.
struct ExpertCopy {
    CopiedPart parts[op::ExpertCache::part_count];
    int32_t part_count = 0;
    const int32_t* slots = nullptr;  ///< from the first expert that it may copy
    int32_t experts = 0;             ///< the most that it copies
    MissedExperts missed;

    constexpr bool fetches() const { return missed.moves != nullptr; }
    constexpr const char* name() const { return fetches() ? "fetch_experts" : "gather_experts"; }
};

}  // namespace quern::gpu
