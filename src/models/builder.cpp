#include "models/builder.h"

#include <algorithm>

namespace quern {
namespace {

void with_operation(const BlockOutput& output, const auto& use) {
    if (const auto* product = std::get_if<op::ProjectAdd>(&output)) use(*product);
    if (const auto* experts = std::get_if<op::Experts>(&output)) use(*experts);
    if (const auto* convolution = std::get_if<op::ConvolveAdd>(&output)) use(*convolution);
}

}  // namespace

Activations Builder::norm(const op::NormWeights& weights) {
    const Activations normed{memory_.normed, width_};
    if (set_next_norm_) {
        set_next_norm_(weights);
        set_next_norm_ = nullptr;
    } else {
        emit(op::Norm{{stack_.residual, weights, normed}});
    }
    return normed;
}

op::Residual Builder::joining(Address stream, const Ending& ending) const {
    return {.stream = stream, .normed = {memory_.normed, width_}, .post_norm = ending.post_norm, .scale = ending.scale};
}

template <class Kind>
void Builder::emit_ending(Kind op, const op::Residual& residual, bool is_aside) {
    op.residual = residual;
    set_next_norm_ = nullptr;
    if (!is_aside) {
        set_next_norm_ = [this, op, index = pass_.size()](const op::NormWeights& weights) mutable {
            op.residual.next_norm = weights;
            pass_[index] = op;
        };
    }
    emit(op);
}

void Builder::add(const BlockOutput& output, const Ending& ending) {
    add_to(joining(stack_.residual, ending), output, false);
}

void Builder::add_aside(const BlockOutput& output, const op::NormWeights& post_norm) {
    needs_.adds_aside = true;
    if (!std::exchange(has_cleared_asides_, true)) {
        for (const Address aside : memory_.asides) emit(op::Clear{aside, width_});
    }
    add_to(joining(memory_.asides[aside_norms_.size()], {}), output, true);
    aside_norms_.push_back(post_norm);
}

void Builder::add_from_aside(const Ending& ending) {
    const op::AddNormedPair pair{{memory_.asides[0], memory_.asides[1]}, {aside_norms_.at(0), aside_norms_.at(1)}};
    aside_norms_.clear();
    emit_ending(pair, joining(stack_.residual, ending));
}

void Builder::scale_stream(float scale) {
    emit_ending(op::Norm{}, joining(stack_.residual, {.scale = scale}));
}

void Builder::normalise_stream(const op::NormWeights& weights) {
    emit(op::Clear{side(width_), width_});
    emit(op::Norm{joining(side(width_), {}), stack_.residual});
    emit(op::Clear{stack_.residual, width_});
    emit_ending(op::Norm{.addend = side(width_)}, joining(stack_.residual, {weights}));
}

Activations Builder::stream() {
    // A norm that joined the addition before would be overwritten here.
    set_next_norm_ = nullptr;
    const Activations packed{memory_.normed, width_};
    emit(op::Pack{stack_.residual, ActivationRole::input, packed});
    return packed;
}

void Builder::keep_input() {
    needs_.keeps_input = true;
    emit(op::Pack{stack_.residual, ActivationRole::input, {memory_.kept, width_}});
}

Activations Builder::kept_input() {
    needs_.reads_earlier_layers = true;
    return {memory_.kept, width_};
}

op::Streams Builder::streams(int32_t count) const {
    return {stack_.streams, stack_.stream_scalars, stack_.residual, count, width_};
}

Address Builder::ngram_rows(std::shared_ptr<const NgramTable> table) {
    needs_.ngrams = std::move(table);
    return memory_.ngram_rows;
}

void Builder::add_to(const op::Residual& residual, BlockOutput output, bool is_aside) {
    if (auto* product = std::get_if<op::ProjectAdd>(&output)) product->sensitive = in_first_block_;
    in_first_block_ = false;
    if (std::exchange(block_stores_, false)) stored_end_ = pass_.size();
    block_log_ = {};
    const int32_t turn = needs_.additions++ % 2;
    if (sliced_ == nullptr) return with_operation(output, [&](const auto& op) { emit_ending(op, residual, is_aside); });
    const bool packed = gathering_ == Gathering::copied_packed;
    emit_ending(packed ? packed_part(output) : plain_part(output, turn), residual, is_aside);
}

void Builder::emit_sum(const BlockOutput& output, Address sum) {
    with_operation(output, [&](auto op) {
        op.residual = {.stream = sum};
        emit(op);
    });
}

op::Reduce Builder::plain_part(const BlockOutput& output, int32_t turn) {
    const ReduceMemory& places = memory_.reduce;
    emit_sum(output, places.partials[turn]);
    op::Reduce reduce{.count = sliced_->count(), .spent = places.partials[1 - turn]};
    if (gathering_ == Gathering::pushed) reduce.push = places.push;
    std::copy_n(gathering_ == Gathering::in_place ? places.peers[turn] : places.inbox, reduce.count, reduce.parts);
    reduce.parts[sliced_->index] = places.partials[turn];
    return reduce;
}

op::Reduce Builder::packed_part(const BlockOutput& output) {
    const ReduceMemory& places = memory_.reduce;
    const Activations packed{places.partials[1], width_};
    op::Reduce reduce{.count = sliced_->count(), .packed = true};
    if (const auto* product = std::get_if<op::ProjectAdd>(&output); product != nullptr && !product->linear.bias) {
        emit(op::Project{product->input, {product->linear.matrix}, 1, packed, product->sensitive});
    } else {
        emit_sum(output, places.partials[0]);
        emit(op::Pack{places.partials[0], ActivationRole::output, packed});
        reduce.spent = places.partials[0];
    }
    std::copy_n(places.inbox, reduce.count, reduce.parts);
    reduce.parts[sliced_->index] = packed.data;
    return reduce;
}

Activations Builder::project(Activations input, const std::vector<Matrix>& matrices) {
    op::Project op{
        .input = input, .output = {block_log_ ? block_log_ : memory_.projected, 0}, .sensitive = in_first_block_};
    for (const Matrix& matrix : matrices) {
        op.matrices[op.count++] = matrix;
        op.output.width += matrix.rows;
    }
    needs_.projected_width = std::max(needs_.projected_width, op.output.width);
    emit(op);
    return op.output;
}

Activations Builder::mixed(int32_t width) {
    needs_.mixed_width = std::max(needs_.mixed_width, width);
    return {memory_.mixed, width};
}

Address Builder::side(int32_t width) {
    needs_.side_width = std::max(needs_.side_width, width);
    return memory_.side;
}

Address Builder::choices(int32_t count) {
    needs_.choices = std::max(needs_.choices, count);
    return memory_.choices;
}

KvCache Builder::kv_cache(const LayerNeeds::Cache& cache) {
    needs_.cache = cache;
    block_stores_ = true;
    return latest_caches_[cache.group] = stack_.caches.at(next_cache_++);
}

KvCache Builder::earlier_kv_cache(const LayerNeeds::Cache& cache) {
    needs_.reads_earlier_layers = true;
    needs_.borrowed_cache = cache;
    return latest_caches_[cache.group];
}

op::TokenRing Builder::ring(uint64_t entry_bytes) {
    needs_.ring_bytes = op::TokenRing::tokens * entry_bytes;
    return {std::exchange(stack_.states, stack_.states + needs_.ring_bytes), stack_.slot_stride};
}

Builder::StatePlace Builder::recurrent_state(const LayerNeeds::State& state) {
    needs_.state = state;
    block_stores_ = true;
    if (verifies_) block_log_ = stack_.log;
    const StatePlace place{stack_.states, stack_.slot_stride};
    stack_.log = stack_.log + memory_.log_stride;
    stack_.states = stack_.states + state.bytes();
    return place;
}

void Builder::reduce_among(const Partition& partition, Gathering gathering) {
    sliced_ = &partition;
    gathering_ = gathering;
}

void Builder::embed(const Matrix& table) {
    emit(op::Embed{table, stack_.residual, memory_.drafts});
}

void Builder::run_layers(const Model& model, bool whole, const std::function<void(size_t)>& before) {
    if (sliced_ != nullptr) emit(op::Clear{memory_.reduce.partials[0], width_});
    const auto stores = [](const Layer& layer) { return layer.needs.cache || layer.needs.state; };
    in_first_block_ = model.first_layer == 0;
    size_t end = model.layers.size();
    // Slices must all stop at one place, and only one of them knows whether a drafter needs later layers.
    while (!whole && !before && sliced_ == nullptr && end > 1 && !stores(model.layers[end - 1])) --end;
    for (size_t index = 0; index < end; ++index) {
        if (before) before(model.first_layer + index);
        if (whole || index + 1 < end) {
            model.layers[index].code(*this);
        } else {
            run_until_stored(model.layers[index]);
        }
    }
}

void Builder::store_keys_and_values(const Layer& layer) {
    only_stores_ = true;
    run_until_stored(layer);
    only_stores_ = false;
}

void Builder::run_until_stored(const Layer& layer) {
    stored_end_ = pass_.size();
    layer.code(*this);
    has_cleared_asides_ = false;
    pass_.erase(pass_.begin() + static_cast<ptrdiff_t>(stored_end_), pass_.end());
    set_next_norm_ = nullptr;
}

void Builder::head(const op::NormWeights& norm, const Matrix& matrix, bool logits) {
    emit(op::Head{stack_.residual, norm, matrix, memory_.hidden, logits ? memory_.logits : Address{}});
}

}  // namespace quern
