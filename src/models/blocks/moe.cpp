#include "models/blocks/moe.h"

#include <algorithm>

#include "base/fail.h"
#include "models/blocks/mlp.h"

namespace quern::block {
namespace {

/// The key is optional, since the matrix `down` has as many columns.
int32_t inner_width_of(Binder& binder, int32_t layer, std::string_view key, std::string_view down) {
    const TensorInfo& tensor = binder.weights().file().tensor(Binder::tensor_name(layer, down) + ".weight");
    return binder.metadata().contains(binder.key(key)) ? binder.size_in(layer, key)
                                                       : static_cast<int32_t>(tensor.columns());
}

/// A pruned model has fewer experts in some layers than its key says.
int32_t expert_count_of(Binder& binder, int32_t layer) {
    const int64_t routed = binder.weights().file().tensor(Binder::tensor_name(layer, "ffn_gate_inp.weight")).rows();
    return static_cast<int32_t>(std::min<int64_t>(binder.size_in(layer, "expert_count"), routed));
}

op::FeedForward bind_routed(Binder& binder, int32_t layer, const MoeOptions& options, int32_t count, int32_t inner,
                            Range held) {
    const bool on_host = binder.feed_forward_on_host(layer);
    const int32_t width = options.latent_width > 0 ? options.latent_width : binder.width();
    const bool gated = is_gated(options.activation);
    std::vector<Projection> parts{{"ffn_up_exps", inner, {held}}};
    if (gated) parts.insert(parts.begin(), {"ffn_gate_exps", inner, {held}});
    const std::vector<Matrix> inputs = binder.projections(layer, "ffn_gate_up_exps", parts, on_host, count, width);
    op::FeedForward routed{
        {gated ? inputs.front() : Matrix{}},
        {inputs.back()},
        {binder.matrix(layer, "ffn_down_exps", inner, width, {.columns = {held}, .on_host = on_host}, count)},
        options.activation};
    if (!options.biases) return routed;

    Ranges held_of_each;
    for (int64_t expert = 0; expert < count; ++expert)
        held_of_each.push_back({expert * inner + held.first, held.count});
    const int64_t channels = int64_t{count} * inner;
    if (gated)
        routed.gate = binder.with_bias(routed.gate.matrix, layer, "ffn_gate_exps", channels, held_of_each, on_host);
    routed.up = binder.with_bias(routed.up.matrix, layer, "ffn_up_exps", channels, held_of_each, on_host);
    // Of the slices, whose outputs are summed, only the first adds it.
    if (held.first == 0)
        routed.down = binder.with_bias(routed.down.matrix, layer, "ffn_down_exps", int64_t{count} * width, {}, on_host);
    return routed;
}

op::Router bind_router(Binder& binder, int32_t layer, const MoeOptions& options, int32_t count, int32_t used) {
    op::Router router{.linear = {binder.matrix(layer, "ffn_gate_inp", binder.width(), count)},
                      .used = used,
                      .scoring = options.scoring,
                      .renormalises = binder.metadata().find_flag(binder.key("expert_weights_norm")).value_or(true)};
    if (options.biases) router.linear = binder.with_bias(router.linear.matrix, layer, "ffn_gate_inp", count);
    if (options.scoring == op::Scoring::sigmoid) {
        if (binder.count("expert_group_count") > 1)
            fail("experts that are chosen by groups ({}) are not supported", binder.key("expert_group_count"));
        router.selection_bias = binder.floats(layer, "exp_probs_b.bias", count);
        if (const float scale = binder.number("expert_weights_scale", 1); scale > 0) router.scale = scale;
    }
    const ModelFile& file = binder.weights().file();
    // NVFP4 matrices take these scales for their own.
    if (options.expert_scales && binder.has(layer, "ffn_down_exps.scale") &&
        file.scales_of(file.tensor(Binder::tensor_name(layer, "ffn_down_exps.weight"))) == nullptr)
        router.expert_scales = binder.floats(layer, "ffn_down_exps.scale", count);
    if (options.shared_expert == SharedExpert::gated)
        router.shared_gate = binder.matrix(layer, "ffn_gate_inp_shexp", binder.width(), 1);
    return router;
}

}  // namespace

Moe::Moe(Binder& binder, int32_t layer, const MoeOptions& options) {
    const int32_t count = expert_count_of(binder, layer);
    const int32_t used = binder.size_in(layer, "expert_used_count");
    if (count > op::max_experts || used > std::min(count, op::max_used_experts)) {
        fail("the model uses {} of {} experts, and the limit is {} of {}", used, count, op::max_used_experts,
             op::max_experts);
    }
    const int32_t inner = inner_width_of(binder, layer, "expert_feed_forward_length", "ffn_down_exps");
    Range held = binder.slice(layer, inner, 1, {"ffn_down_exps"});
    if (options.shared_expert != SharedExpert::none) {
        const int32_t shared_inner =
            inner_width_of(binder, layer, "expert_shared_feed_forward_length", "ffn_down_shexp");
        // Kernels are fastest where all experts have one width, so equal widths are cut alike.
        if (shared_inner == inner) held = binder.slice(layer, inner, 1, {"ffn_down_exps", "ffn_down_shexp"});
        const Range shared_held =
            shared_inner == inner ? held : binder.slice(layer, shared_inner, 1, {"ffn_down_shexp"});
        if (shared_held.count > 0)
            shared_ = bind_mlp(binder, layer, {options.activation, "_shexp", true}, shared_inner, shared_held);
    }
    if (held.count > 0) routed_ = bind_routed(binder, layer, options, count, inner, held);
    if (Weights& weights = binder.weights();
        weights.placement().caches_experts() && binder.feed_forward_on_host(layer) && count > 1) {
        cached_ = std::make_shared<op::Experts>(op::Experts{.count = count, .used = used, .routed = routed_});
        weights.cached_experts.push_back(cached_);
    }
    if (routed_.inner() == 0 && shared_.inner() == 0) return;
    router_ = bind_router(binder, layer, options, count, used);
    if (options.latent_width == 0) return;
    to_latent_ = binder.matrix(layer, "ffn_latent_down", binder.width(), options.latent_width);
    from_latent_ = binder.matrix(layer, "ffn_latent_up", options.latent_width, binder.width());
}

BlockOutput Moe::operator()(Builder& builder, Activations input) const {
    route(builder, input);
    return mix(builder, input);
}

void Moe::route(Builder& builder, Activations input) const {
    if (router_.used > 0) builder.emit(op::Route{input, router_, builder.choices(router_.used + 1)});
}

BlockOutput Moe::mix(Builder& builder, Activations input) const {
    if (router_.used == 0) return {};
    op::Experts experts{input, builder.choices(router_.used + 1), router_.experts(), router_.used, routed_, shared_};
    if (cached_) experts.cache = cached_->cache;
    if (to_latent_.rows == 0) return experts;

    const Activations latent = experts.input = builder.mixed(to_latent_.rows);
    const Address sum = builder.side(latent.width);
    experts.residual = {.stream = sum, .normed = {.width = latent.width}};
    builder.emit(op::Activate{.input = builder.project(input, {to_latent_}), .output = latent});
    builder.emit(op::Clear{sum, latent.width});
    builder.emit(experts);
    builder.emit(op::Pack{sum, ActivationRole::input, latent});
    return op::ProjectAdd{latent, {from_latent_}};
}

}  // namespace quern::block
