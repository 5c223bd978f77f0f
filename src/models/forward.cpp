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

void StackWriter::add_rest(const Layer& layer, const op::NormWeights& next_norm) {
    const Activations own = normed(layer.ffn.down.rows);
    pass_.emplace_back(op::ProjectAdd{
        {memory_.mixed, layer.mixer_output.columns}, layer.mixer_output, stack_.residual, layer.ffn_norm, own});
    if (layer.mixture) {
        op::Route route = layer.mixture->route;
        route.input = own;
        route.choices = memory_.choices;
        pass_.insert(pass_.end(),
                     {route, op::Experts{own, route.choices, route.router.rows, route.used, layer.mixture->experts,
                                         layer.ffn, stack_.residual, next_norm, own}});
        return;
    }
    const Activations inner{memory_.mixed, layer.ffn.down.columns};
    pass_.emplace_back(op::GateUp{own, layer.ffn.gate, layer.ffn.up, inner});
    pass_.emplace_back(op::ProjectAdd{inner, layer.ffn.down, stack_.residual, next_norm, own});
}

void StackWriter::add_all(const Model& model, bool whole, const std::function<void(size_t)>& before) {
    pass_.emplace_back(op::Embed{model.embedding, stack_.residual, memory_.drafts});
    pass_.emplace_back(op::Norm{stack_.residual, model.layers.front().mixer_norm, normed(model.width())});
    for (size_t index = 0; index < model.layers.size(); ++index) {
        const bool last = index + 1 == model.layers.size();
        if (before) before(index);
        add_mixer(model.layers[index]);
        if (last && !whole) return;
        add_rest(model.layers[index], last ? op::NormWeights{} : model.layers[index + 1].mixer_norm);
    }
    if (before) before(model.layers.size());
}

void StackWriter::add_head(const op::NormWeights& norm, const Matrix& head, Outputs outputs) {
    if (outputs == Outputs::none) return;
    pass_.emplace_back(
        op::Head{stack_.residual, norm, head, memory_.hidden, outputs == Outputs::logits ? memory_.logits : Address{}});
}

void StackWriter::add_replays(const Model& model) {
    for (const Layer& layer : model.layers) {
        if (std::holds_alternative<op::DeltaNet>(layer.mixer)) pass_.emplace_back(next_delta_net(layer));
    }
}

Pass forward_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory, const PassKind& kind) {
    if (!kind.feeds_drafter) drafter = nullptr;
    Pass pass;
    StackWriter writer(pass, memory, memory.own, kind.verifies);
    writer.add_all(model, kind.outputs != Outputs::none || (drafter != nullptr && drafter->needs_last_layer),
                   [&](size_t layer) {
                       if (drafter != nullptr) drafter->add_tap(pass, memory, layer);
                   });
    writer.add_head(model.final_norm, model.head, kind.outputs);
    if (drafter != nullptr) drafter->add_history(pass, memory, kind.verifies);
    return pass;
}

Pass replay_pass(const Model& model, const Drafter* drafter, const ForwardMemory& memory) {
    Pass pass;
    StackWriter(pass, memory, memory.own, true).add_replays(model);
    if (drafter != nullptr) drafter->add_replay(pass, memory);
    return pass;
}

}  // namespace quern
