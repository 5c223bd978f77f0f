#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "engine/planning/networks.h"

namespace quern {

/// How much of everything there is room for.
struct Capacity {
    int32_t context = 0;
    int32_t slots = 0;
    /// Of the recurrent and window groups, kept on the device for the prefix cache.
    int32_t snapshots = 0;
    int32_t prompt_rows = 0;
    int32_t logit_rows = 0;
    /// The most rows of a step that verifies drafts; 0 without speculation.
    int32_t verified_rows = 0;
    TensorType key_type = TensorType::f16;
    TensorType value_type = TensorType::f16;

    /// Of one image; 0 without a vision encoder.
    int32_t image_tokens = 0;
    /// Whether there is room for an op::KvCopy, where that would be used.
    bool copies_kv = false;

    /// One more than the context fills, for the copy of a shared last page.
    int32_t pages() const { return (context - 1) / page_tokens + 2; }
    int32_t hidden_rows() const;
    /// Of one slot in a window group: the window, and the rows of one step ahead of it.
    int32_t ring_pages(int32_t window) const;
};

/// Of one snapshot in a window group. A window seldom starts where a page does, so it touches one more.
constexpr int32_t snapshot_pages(int32_t window) {
    return (window - 1) / page_tokens + 2;
}

/// The KV pages of one cache group on one device. A window group has the slots' rings first, and then the snapshots.
struct PagePool {
    int32_t pages = 0;
    /// As BatchTables::page_tables.
    Address page_tables;
    /// Of a page in all the group's layers.
    uint64_t page_bytes = 0;
};

/// A bit for each page of a sparse history, whatever the context.
inline constexpr uint64_t history_mark_bytes = 32768;

inline constexpr uint64_t draft_bytes = sizeof(int32_t) * most_draft_tokens * max_generated_rows;

/// Every place on the device but the weights.
struct StepMemory {
    ForwardMemory forward;
    VisionMemory vision;
    BatchTables tables;
    op::Sample sample;
    Address workspace;
    std::map<CacheGroup, PagePool> pools;
    std::vector<Address> states;  ///< the recurrent group's pool: the slots' states, and then the snapshots'
    /// A state is the model's, then the drafter's, and then the marks of a sparse history.
    uint64_t state_bytes = 0;
    /// For a sparse history: the drafter's page tables without the pages that it has not seen.
    Address draft_page_tables;
    Address exchange;  ///< for Offload
    /// For a sliced head: room for all the slices, each after the other.
    Address gathered_logits;
    uint64_t workspace_bytes = 0;

    /// Of all pools, without the snapshots in them.
    uint64_t kv_bytes(const Capacity& capacity) const;
    /// Of one snapshot, in all groups.
    uint64_t snapshot_bytes() const;
    /// As `forward`, but the drafter attends only to the pages that it has seen.
    ForwardMemory for_drafting() const;
};

/// Whether a sequence can only resume where a snapshot was taken.
bool needs_snapshots(const Networks& networks);

/// Of the op::KvCopy that the model's layers share, or 0 if none would use it.
uint64_t kv_copy_bytes(const Model& model, const Capacity& capacity);

/// Measuring the workspace takes most of the time. It does not depend on the context, so it may be known already.
StepMemory lay_out(const Networks& networks, const Device& device, const Capacity& capacity, Arena& arena,
                   uint64_t known_workspace_bytes = 0);

/// The shape in which a batch runs. Rounding up keeps the number of recorded segments small.
BatchShape padded_shape(RowKind kind, const BatchCounts& counts, Outputs outputs, const Capacity& capacity);

/// The same for an image's patches or cells. It is never a small batch, where activations would be rounded to 8 bits.
inline BatchShape vision_shape(int32_t rows) {
    return {RowKind::prompt, round_up(rows, 128), 1, 0};
}

}  // namespace quern
