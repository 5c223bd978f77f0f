#pragma once

#include <cstdint>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "engine/planning/networks.h"

namespace quern {

/// How much of everything there is room for.
struct Capacity {
    int32_t context = 0;
    int32_t slots = 0;
    /// Recurrent states kept on the device for the prefix cache. They follow the slots' own.
    int32_t snapshots = 0;
    int32_t prompt_rows = 0;
    int32_t logit_rows = 0;
    /// The most rows of a step that verifies drafts; 0 without speculation.
    int32_t verified_rows = 0;
    TensorType key_type = TensorType::f16;
    TensorType value_type = TensorType::f16;

    /// Of one image; 0 without a vision encoder.
    int32_t image_tokens = 0;

    /// One more than the context fills, for the copy of a shared last page.
    int32_t pages() const { return (context - 1) / page_tokens + 2; }
    int32_t hidden_rows() const;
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
    std::vector<Address> states;  ///< the slots' own, and then the snapshots
    /// A state is the model's, then the drafter's, and then the marks of a sparse history.
    uint64_t state_bytes = 0;
    /// As BatchTables::page_tables, with only the pages that the drafter has seen.
    Address draft_page_tables;
    Address exchange;  ///< for Offload
    /// For a sliced head: room for all the slices, each after the other.
    Address gathered_logits;
    uint64_t workspace_bytes = 0;
    uint64_t page_bytes = 0;
};

uint64_t state_bytes(const Networks& networks);

/// Measuring the workspace takes most of the time. It does not depend on the context, so it may be known already.
StepMemory lay_out(const Networks& networks, const Device& device, const Capacity& capacity, Arena& arena,
                   uint64_t known_workspace_bytes = 0);

/// The shape in which a batch runs. Rounding up keeps the number of recorded segments small.
BatchShape padded_shape(RowKind kind, const BatchCounts& counts, Outputs outputs, const Capacity& capacity);

/// The same for an image's patches or cells. It is never narrow, where activations would be rounded to 8 bits.
inline BatchShape vision_shape(int32_t rows) {
    return {RowKind::prompt, round_up(rows, 128), 1, 0};
}

}  // namespace quern
