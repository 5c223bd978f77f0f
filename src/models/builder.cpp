#include "models/builder.h"

#include <algorithm>

namespace quern {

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

template <class Kind>
void Builder::emit_ending(Kind op) {
    op.residual = {.stream = stack_.residual, .normed = {memory_.normed, width_}};
    set_next_norm_ = [this, op, index = pass_.size()](const op::NormWeights& weights) mutable {
        op.residual.next_norm = weights;
        pass_[index] = op;
    };
    emit(op);
}

void Builder::add(const BlockOutput& output) {
    if (std::exchange(block_stores_, false)) stored_end_ = pass_.size();
    block_log_ = {};
    const auto with_operation = [&](const auto& use) {
        if (const auto* product = std::get_if<op::ProjectAdd>(&output)) use(*product);
        if (const auto* experts = std::get_if<op::Experts>(&output)) use(*experts);
    };
    const int32_t turn = needs_.additions++ % 2;
    if (sliced_ == nullptr) return with_operation([&](const auto& op) { emit_ending(op); });

    const ReduceMemory& places = memory_.reduce;
    with_operation([&](auto op) {
        op.residual = {.stream = places.partials[turn]};
        emit(op);
    });
    op::Reduce reduce{.count = sliced_->count(), .spent = places.partials[1 - turn]};
    std::copy_n(reads_peers_ ? places.peers[turn] : places.inbox, reduce.count, reduce.parts);
    reduce.parts[sliced_->index] = places.partials[turn];
    emit_ending(reduce);
}

Activations Builder::project(Activations input, const std::vector<Matrix>& matrices) {
    op::Project op{.input = input, .output = {block_log_ ? block_log_ : memory_.projected, 0}};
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

Address Builder::choices(int32_t count) {
    needs_.choices = std::max(needs_.choices, count);
    return memory_.choices;
}

KvCache Builder::kv_cache(const LayerNeeds::Cache& cache) {
    needs_.cache = cache;
    block_stores_ = true;
    return stack_.caches.at(next_cache_++);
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

void Builder::reduce_among(const Partition& partition, bool reads_peers) {
    sliced_ = &partition;
    reads_peers_ = reads_peers;
}

void Builder::embed(const Matrix& table) {
    emit(op::Embed{table, stack_.residual, memory_.drafts});
}

void Builder::run_layers(const Model& model, bool whole, const std::function<void(size_t)>& before) {
    if (sliced_ != nullptr) emit(op::Clear{memory_.reduce.partials[0], width_});
    for (size_t index = 0; index < model.layers.size(); ++index) {
        if (before) before(model.first_layer + index);
        if (whole || index + 1 < model.layers.size()) {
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
    pass_.erase(pass_.begin() + static_cast<ptrdiff_t>(stored_end_), pass_.end());
    set_next_norm_ = nullptr;
}

void Builder::head(const op::NormWeights& norm, const Matrix& matrix, bool logits) {
    emit(op::Head{stack_.residual, norm, matrix, memory_.hidden, logits ? memory_.logits : Address{}});
}

}  // namespace quern
