#include "models/forward.h"

#include "device/delta_state.h"
#include "models/drafter.h"

namespace quern {

op::DeltaNet StackWriter::next_delta_net(const Layer& layer) {
    auto delta_net = std::get<op::DeltaNet>(layer.mixer);
    delta_net.input = {logs_ ? stack_.log : memory_.projected, layer.projected_width()};
    delta_net.states = stack_.states;
    delta_net.slot_stride = stack_.slot_stride;
    stack_.states = stack_.states + delta_net.value_heads * sizeof(DeltaHeadState);
    stack_.log = stack_.log + memory_.log_stride;
    return delta_net;
}

void StackWriter::add_mixer(const Layer& layer) {
    const auto add = [&](auto mixer) {
        if (layer.projections.empty()) return;
        op::Project project{.input = normed(layer.mixer_output.rows), .output = mixer.input};
        for (const Matrix& matrix : layer.projections) project.matrices[project.count++] = matrix;
        mixer.output = {memory_.mixed, layer.mixer_output.columns};
        pass_.insert(pass_.end(), {project, mixer});
    };
    if (std::holds_alternative<op::DeltaNet>(layer.mixer)) return add(next_delta_net(layer));
    auto attention = std::get<op::Attention>(layer.mixer);
    attention.input = {memory_.projected, layer.projected_width()};
    attention.cache = stack_.caches[next_cache_++];
    add(attention);
}

void StackWriter::add_history(const Layer& layer) {
    const std::vector<Matrix>& all = layer.projections;
    auto attention = std::get<op::Attention>(layer.mixer);
    attention.heads = 0;
    if (attention.bias) attention.bias = attention.bias + all[0].rows * sizeof(float);
    attention.input = {memory_.projected, all[1].rows + all[2].rows};
    attention.cache = stack_.caches[next_cache_++];
    pass_.insert(pass_.end(), {op::Project{normed(all[1].columns), {all[1], all[2]}, 2, attention.input}, attention});
}

void StackWriter::reduce_among(const Share& share, bool reads_peers) {
    sliced_ = &share;
    reads_peers_ = reads_peers;
}

template <class Kind>
void StackWriter::add_sum(Kind op, bool empty, int32_t half) {
    if (sliced_ == nullptr) {
        pass_.emplace_back(op);
        return;
    }
    const ReduceMemory& places = memory_.reduce;
    op::Reduce reduce{{}, sliced_->count(), places.partials[1 - half], op.residual};
    std::copy_n(reads_peers_ ? places.peers[half] : places.inbox, reduce.count, reduce.parts);
    reduce.parts[sliced_->index] = places.partials[half];
    op.residual = {places.partials[half]};
    if (!empty) pass_.emplace_back(op);
    pass_.emplace_back(reduce);
}

void StackWriter::add_rest(const Layer& layer, int32_t width, const op::NormWeights& next_norm) {
    const Activations own = normed(width);
    add_sum(
        op::ProjectAdd{
            {memory_.mixed, layer.mixer_output.columns}, {layer.mixer_output}, {stack_.residual, layer.ffn_norm, own}},
        layer.projections.empty(), 0);
    if (layer.mixture) {
        op::Route route = layer.mixture->route;
        route.input = own;
        route.choices = memory_.choices;
        pass_.emplace_back(route);
        return add_sum(op::Experts{own,
                                   route.choices,
                                   route.router.experts(),
                                   route.router.used,
                                   layer.mixture->experts,
                                   layer.ffn,
                                   {stack_.residual, next_norm, own}},
                       false, 1);
    }
    const Activations inner{memory_.mixed, layer.ffn.inner()};
    if (inner.width > 0) pass_.emplace_back(op::GateUp{own, layer.ffn.gate, layer.ffn.up, inner});
    add_sum(op::ProjectAdd{inner, layer.ffn.down, {stack_.residual, next_norm, own}}, inner.width == 0, 1);
}

void StackWriter::add_embedding(const Model& model) {
    pass_.emplace_back(op::Embed{model.embedding, stack_.residual, memory_.drafts});
}

void StackWriter::add_layers(const Model& model, bool whole, const std::function<void(size_t)>& before) {
    if (model.layers.empty()) return;
    if (sliced_ != nullptr) pass_.emplace_back(op::Clear{memory_.reduce.partials[0], model.width()});
    pass_.emplace_back(op::Norm{{stack_.residual, model.layers.front().mixer_norm, normed(model.width())}});
    for (size_t index = 0; index < model.layers.size(); ++index) {
        const bool last = index + 1 == model.layers.size();
        if (before) before(model.first_layer + index);
        add_mixer(model.layers[index]);
        if (last && !whole) return;
        add_rest(model.layers[index], model.width(), last ? op::NormWeights{} : model.layers[index + 1].mixer_norm);
    }
}

void StackWriter::add_head(const op::NormWeights& norm, const Matrix& head, Outputs outputs) {
    if (outputs == Outputs::none) return;
    pass_.emplace_back(
        op::Head{stack_.residual, norm, head, memory_.hidden, outputs == Outputs::logits ? memory_.logits : Address{}});
}

void StackWriter::add_replays(const Model& model) {
    for (const Layer& layer : model.layers) {
        if (!std::holds_alternative<op::DeltaNet>(layer.mixer)) continue;
        if (const op::DeltaNet delta_net = next_delta_net(layer); delta_net.value_heads > 0)
            pass_.emplace_back(delta_net);
    }
}

Pass forward_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory, const PassKind& kind) {
    if (!kind.feeds_drafter) drafter = nullptr;
    Pass pass;
    StackWriter writer(pass, memory, memory.own, kind.verifies);
    const Share& share = model.share;
    if (share.by_tensor) writer.reduce_among(share, kind.reads_peers);
    if (share.embeds() && !kind.embedded) writer.add_embedding(model);
    const auto tap = [&](size_t layer) {
        if (drafter != nullptr) drafter->add_tap(pass, memory, layer);
    };
    writer.add_layers(model, kind.finishes_layers || !(share.by_tensor || share.is_main()), tap);
    if (share.is_main() && kind.finishes_layers) tap(model.first_layer + model.layers.size());
    if (model.head_slice && kind.outputs == Outputs::logits) {
        if (model.head.data)
            pass.emplace_back(
                op::Head{memory.own.residual, model.final_norm, model.head, memory.hidden, memory.own_logits});
    } else if (share.is_main()) {
        writer.add_head(model.final_norm, model.head.data ? model.head : model.embedding, kind.outputs);
    }
    if (drafter != nullptr && share.is_main()) drafter->add_history(pass, memory, kind.verifies);
    return pass;
}

Pass replay_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory) {
    Pass pass;
    StackWriter(pass, memory, memory.own, true).add_replays(model);
    if (drafter != nullptr) drafter->add_replay(pass, memory);
    return pass;
}

}  // namespace quern
