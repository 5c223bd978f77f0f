#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <variant>
#include <vector>

#include "device/operations.h"
#include "models/forward_memory.h"
#include "models/model.h"

namespace quern {

using Pass = std::vector<Operation>;

/// The last operation of a block, still without its Residual. It is empty where a device holds no part of the block.
using BlockOutput = std::variant<std::monostate, op::ProjectAdd, op::Experts, op::ConvolveAdd>;

/// A part of a layer with its weights, such as attention or an MLP. It takes the normed residual stream.
using Block = std::function<BlockOutput(Builder&, Activations)>;

/// How a result y joins the residual stream: stream = (stream + N(y; post_norm)) scale. The norm is optional.
struct Ending {
    op::NormWeights post_norm;
    float scale = 1;
};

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
    void add(const BlockOutput& output, const Ending& ending = {});
    /// Keeps N(output; post_norm) beside the residual stream, for each of two blocks that read the same stream.
    void add_aside(const BlockOutput& output, const op::NormWeights& post_norm);
    /// Adds the sum of those two to the residual stream.
    void add_from_aside(const Ending& ending);
    void scale_stream(float scale);
    /// The residual stream becomes N(itself; weights).
    void normalise_stream(const op::NormWeights& weights);
    /// The residual stream as it is, valid until the next norm.
    Activations stream();
    /// Keeps the residual stream as it is now, for `kept_input` in this layer and later ones.
    void keep_input();
    Activations kept_input();

    // For layers with several residual streams. `add` then leaves its result in their part.

    op::Streams streams(int32_t count) const;
    /// Room for what a block reads in place of a norm's result.
    Activations block_input() const { return {memory_.normed, width_}; }
    /// Plain rows: each token's entries of the table, side by side.
    Address ngram_rows(std::shared_ptr<const NgramTable> table);

    // For blocks. The activations that these give out are valid until the block has been added.

    void emit(const Operation& operation) { pass_.push_back(operation); }
    /// The products of `input` with all `matrices`, side by side.
    Activations project(Activations input, const std::vector<Matrix>& matrices);
    /// Room for the input of a block's last product.
    Activations mixed(int32_t width);
    /// Room for plain rows.
    Address side(int32_t width);
    /// Room for op::Choice[rows][count].
    Address choices(int32_t count);

    /// Declares the layer's KV cache, and returns it with its pages. Every slice of the layer must, even an empty one.
    KvCache kv_cache(const LayerNeeds::Cache& cache);
    /// The cache of the latest layer that declared one in the same group.
    KvCache earlier_kv_cache(const LayerNeeds::Cache& cache);
    /// The places of op::SelectBlocks, after `kv_cache`.
    Address index_pages() const { return stack_.index_pages.at(next_cache_ - 1); }
    Address kv_copy() const { return stack_.kv_copy; }
    Address block_scores() const { return memory_.block_scores; }
    /// Declares the layer's ring, before any recurrent state.
    op::TokenRing ring(uint64_t entry_bytes);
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

    /// The residual stream, for an operation that reads its plain rows.
    Address plain_stream() const { return stack_.residual; }
    /// Where op::Embed finds the tokens that are drafts.
    Address drafts() const { return memory_.drafts; }

    // For passes.

    /// From now on, the layers are slices.
    void reduce_among(const Partition& partition, Gathering gathering);
    void embed(const Matrix& table);
    /// `before` is called with each layer's index in the whole model. Unless `whole`, the last layer ends once it has
    /// written its cache or state. Without `before` either, that is the last layer that has one.
    void run_layers(const Model& model, bool whole, const std::function<void(size_t)>& before = {});
    /// Of all the layer's work, only what extends its KV cache.
    void store_keys_and_values(const Layer& layer);
    /// Without `logits`, it stops at the final norm.
    void head(const op::NormWeights& norm, const Matrix& matrix, bool logits = true);

    /// Of everything built so far.
    const LayerNeeds& needs() const { return needs_; }
    const Pass& replays() const { return replays_; }

private:
    op::Residual joining(Address stream, const Ending& ending) const;
    /// Appends an operation with its Residual. If that is the residual stream's, the next norm can join it.
    template <class Kind>
    void emit_ending(Kind op, const op::Residual& residual, bool is_aside = false);
    void add_to(const op::Residual& residual, BlockOutput output, bool is_aside);
    /// Each leaves this device's part of a block's output where the Reduce that it returns takes it.
    op::Reduce plain_part(const BlockOutput& output, int32_t turn);
    op::Reduce packed_part(const BlockOutput& output);
    void emit_sum(const BlockOutput& output, Address sum);
    void run_until_stored(const Layer& layer);

    Pass& pass_;
    const ForwardMemory& memory_;
    StackMemory stack_;  ///< its addresses move on with each layer
    int32_t width_;
    bool verifies_;
    bool only_stores_ = false;
    /// The embedding is small, so the first block's result is most of the residual stream, and every later block
    /// magnifies its errors.
    bool in_first_block_ = false;
    const Partition* sliced_ = nullptr;
    Gathering gathering_ = Gathering::copied;

    size_t next_cache_ = 0;
    std::map<CacheGroup, KvCache> latest_caches_;
    /// Once is enough, since each sum leaves them clear.
    bool has_cleared_asides_ = false;
    std::vector<op::NormWeights> aside_norms_;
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
