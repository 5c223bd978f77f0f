#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "device/operations.h"
#include "models/model.h"

namespace quern {

class Drafter;

using Pass = std::vector<Operation>;

/// What one stack of layers, the model's or a drafter's, keeps of each sequence.
struct StackMemory {
    Address residual;
    std::vector<KvCache> caches;  ///< one for each attention layer
    Address states;               ///< for each slot, every DeltaNet layer's heads in order
    uint64_t slot_stride = 0;
    /// Where each DeltaNet layer's input stays, `log_stride` apart, from a verification until its replay.
    Address log;
};

/// Under a split by tensor, each half of a layer adds into a zeroed partial sum, and a Reduce takes all devices'.
struct ReduceMemory {
    /// The two halves take turns, so that a device may start the next while others still read its last.
    Address partials[2];
    /// Copies of the other devices' partial sums.
    Address inbox[op::max_parts];
    /// The originals, with peer access.
    Address peers[2][op::max_parts];
};

/// Where a forward pass keeps what is not a weight.
struct ForwardMemory {
    StackMemory own;
    Address normed;     ///< input role, as wide as the model
    Address projected;  ///< output role
    Address mixed;      ///< input role
    Address choices;
    Address hidden;
    Address logits;
    /// For a sliced head: the logits of this device's tokens.
    Address own_logits;
    ReduceMemory reduce;

    // For speculation.
    Address drafts;  ///< int32_t[]
    uint64_t log_stride = 0;
    StackMemory drafter;
    /// The drafter's state as its drafts change it, with the stride of Drafter::state_bytes.
    Address draft_states;
};

/// How far a pass goes for its output rows.
enum class Outputs : uint8_t { none, hidden, logits };

struct PassKind {
    Outputs outputs = Outputs::logits;
    /// Spans may hold back their rows, for replay_pass.
    bool verifies = false;
    /// The drafter, if there is one, takes these rows into its history.
    bool feeds_drafter = true;

    /// Whether anything needs the residual after the last layer.
    bool finishes_layers = true;
    /// The residual is there already.
    bool embedded = false;
    bool reads_peers = false;

    auto operator<=>(const PassKind&) const = default;
};

/// Appends the operations of a stack's layers, in order.
class StackWriter {
public:
    StackWriter(Pass& pass, const ForwardMemory& memory, StackMemory stack, bool logs = false)
        : pass_(pass), memory_(memory), stack_(std::move(stack)), logs_(logs) {}

    Activations normed(int32_t width) const { return {memory_.normed, width}; }
    /// These read `normed`.
    void add_mixer(const Layer& layer);
    /// Only stores the layer's keys and values.
    void add_history(const Layer& layer);
    /// All that follows the mixer. It leaves `normed` ready if there is a next norm.
    void add_rest(const Layer& layer, int32_t width, const op::NormWeights& next_norm);
    void add_embedding(const Model& model);
    /// Unless `whole`, it stops at the last mixer, after which nothing is stored. `before` is called with each layer's
    /// index in the whole model.
    void add_layers(const Model& model, bool whole, const std::function<void(size_t)>& before = {});
    void add_head(const op::NormWeights& norm, const Matrix& head, Outputs outputs);
    /// From now on, the layers are slices.
    void reduce_among(const Share& share, bool reads_peers);
    void add_replays(const Model& model);

private:
    op::DeltaNet next_delta_net(const Layer& layer);
    /// Adds the operation that ends a half of a layer, unless it is `empty`.
    template <class Kind>
    void add_sum(Kind op, bool empty, int32_t half);

    Pass& pass_;
    const ForwardMemory& memory_;
    StackMemory stack_;  ///< its addresses move on with each layer
    bool logs_;
    size_t next_cache_ = 0;
    const Share* sliced_ = nullptr;
    bool reads_peers_ = false;
};

/// One device's part of it.
Pass forward_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory, const PassKind& kind);

/// Gives the recurrent states the rows of the last verification that are kept now.
Pass replay_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory);

}  // namespace quern
