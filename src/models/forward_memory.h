#pragma once

#include <cstdint>
#include <vector>

#include "device/operations.h"

namespace quern {

/// What one stack of layers, the model's or a drafter's, keeps of each sequence.
struct StackMemory {
    Address residual;
    std::vector<KvCache> caches;  ///< one for each attention layer
    Address states;               ///< for each slot, every recurrent layer's heads in order
    uint64_t slot_stride = 0;
    /// Where each recurrent layer's input stays, `log_stride` apart, from a verification until its replay.
    Address log;
    /// Beside each cache: the pages of its index, if it has one.
    std::vector<Address> index_pages;
    Address kv_copy;  ///< optional: see op::KvCopy
    // For op::Streams, whose part is `residual`.
    Address streams;
    Address stream_scalars;
};

/// How a Reduce gets the other devices' partial sums.
enum class Gathering : uint8_t {
    copied,  ///< into the inbox
    /// The same, as activations of the output role. Only the second of the partial sums is then sent.
    copied_packed,
    in_place,
    pushed,
};

/// Under a split by tensor, each block of a layer adds into a zeroed partial sum, and a Reduce takes all devices'.
struct ReduceMemory {
    /// Blocks take these in turn, so that a device may start the next while others still read its last.
    Address partials[2];
    /// Copies of the other devices' partial sums.
    Address inbox[op::max_parts];
    /// The originals, with peer access.
    Address peers[2][op::max_parts];
    op::Push push;

    /// What the other devices copy for the pass's Reduce of that number.
    Address sent(Gathering gathering, size_t number) const {
        return partials[gathering == Gathering::copied_packed ? 1 : number % 2];
    }
};

/// Where a forward pass keeps what is not a weight.
struct ForwardMemory {
    /// Of the model itself, as against its drafter.
    StackMemory target;
    Address normed;     ///< input role, as wide as the model
    Address projected;  ///< output role
    Address mixed;      ///< input role
    Address side;       ///< plain rows
    Address asides[2];  ///< plain rows: see Builder::add_aside
    Address kept;       ///< input role: see Builder::keep_input
    Address choices;
    Address ngram_rows;    ///< plain rows, which the host writes
    Address block_scores;  ///< see op::SelectBlocks
    Address hidden;
    Address logits;
    /// For a sliced head: the logits of this device's tokens.
    Address slice_logits;
    ReduceMemory reduce;

    // For speculation.
    Address drafts;  ///< int32_t[]
    uint64_t log_stride = 0;
    StackMemory drafter;
    /// The drafter's state as its drafts change it, with the stride of Drafter::state_bytes.
    Address draft_states;
    /// What a head gives that skips some tokens.
    Address short_logits;
};

}  // namespace quern
