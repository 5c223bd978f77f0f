#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <variant>
#include <vector>

#include "device/operations.h"
#include "models/forward_memory.h"
#include "models/model.h"

namespace quern {

using Pass = std::vector<Operation>;

/// The last operation of a block, still without its Residual. It is empty where a device holds no part of the block.
using BlockOutput = std::variant<std::monostate, op::ProjectAdd, op::Experts>;

/// A part of a layer with its weights, such as attention or an MLP. It takes the normed residual stream.
using Block = std::function<BlockOutput(Builder&, Activations)>;

/// Turns the code of layers into the operations of a pass, so that this code knows nothing of addresses or devices.
///
/// Two rules keep a pass short and right. A norm becomes the ending of the addition before it, and costs no operation.
/// Under a split by tensor, an addition goes to the device's partial sum, and an all-reduce takes over the ending.
class Builder {
public:
    /// Appends to `pass`. If it `verifies`, the inputs of recurrent layers stay in the stack's log, for a replay.
    Builder(Pass& pass, const ForwardMemory& memory, StackMemory stack, int32_t width, bool verifies = false)
        : pass_(pass), memory_(memory), stack_(std::move(stack)), width_(width), verifies_(verifies) {}

    // For layers.

    /// N(residual stream; weights), valid until the next norm.
    Activations norm(const op::NormWeights& weights);
    /// Adds to the residual stream.
    void add(const BlockOutput& output);

    // For blocks. The activations that these give out are valid until the block has been added.

    void emit(const Operation& operation) { pass_.push_back(operation); }
    /// The products of `input` with all `matrices`, side by side.
    Activations project(Activations input, const std::vector<Matrix>& matrices);
    /// Room for the input of a block's last product.
    Activations mixed(int32_t width);
    /// Room for op::Choice[rows][count].
    Address choices(int32_t count);

    /// Declares the layer's KV cache, and returns it with its pages. Every slice of the layer must, even an empty one.
    KvCache kv_cache(const LayerNeeds::Cache& cache);
    /// Whether only what a block leaves in its cache matters, and not its output.
    bool only_stores() const { return only_stores_; }

    struct StatePlace {
        Address states;
        uint64_t slot_stride = 0;
    };
    /// Declares the layer's recurrent state, in every slice of it. Call it before `project`: a verification must keep
    /// that output for the replay.
    StatePlace recurrent_state(const LayerNeeds::State& state);
    /// Notes the operation that advances the state by the rows that a verification keeps.
    void replay_with(const Operation& operation) { replays_.push_back(operation); }

    // For passes.

    /// From now on, the layers are slices.
    void reduce_among(const Partition& partition, bool reads_peers);
    void embed(const Matrix& table);
    /// Unless `whole`, the last layer ends once it has written its cache or state. `before` is called with each
    /// layer's index in the whole model.
    void run_layers(const Model& model, bool whole, const std::function<void(size_t)>& before = {});
    /// Of all the layer's work, only what extends its KV cache.
    void store_keys_and_values(const Layer& layer);
    /// Without `logits`, it stops at the final norm.
    void head(const op::NormWeights& norm, const Matrix& matrix, bool logits = true);

    /// Of everything built so far.
    const LayerNeeds& needs() const { return needs_; }
    const Pass& replays() const { return replays_; }

private:
    /// Appends an operation that ends in the residual stream, where the next norm can join it.
    template <class Kind>
    void emit_ending(Kind op);
    void run_until_stored(const Layer& layer);

    Pass& pass_;
    const ForwardMemory& memory_;
    StackMemory stack_;  ///< its addresses move on with each layer
    int32_t width_;
    bool verifies_;
    bool only_stores_ = false;
    const Partition* sliced_ = nullptr;
    bool reads_peers_ = false;

    size_t next_cache_ = 0;
    /// Set while the last addition has no norm yet.
    std::function<void(const op::NormWeights&)> set_next_norm_;
    /// Whether the current block has a cache or a state, and where its projections go if they are logged.
    bool block_stores_ = false;
    Address block_log_;
    /// The length of the pass when the latest such block had done its writing.
    size_t stored_end_ = 0;
    LayerNeeds needs_;
    Pass replays_;
};

}  // namespace quern
