#include "models/blocks/moe.h"

#include <algorithm>

#include "base/fail.h"
#include "models/blocks/mlp.h"

namespace quern::block {
namespace {

/// The key is optional, since the matrix `down` has as many columns.
int32_t inner_width_of(Binder& binder, int32_t layer, std::string_view key, std::string_view down) {
    const TensorInfo& tensor = binder.weights().file().tensor(Binder::tensor_name(layer, down) + ".weight");
    return binder.size(key, static_cast<int32_t>(tensor.columns()));
}

op::FeedForward bind_routed(Binder& binder, int32_t layer, int32_t count, int32_t inner, Range held) {
    const bool on_host = binder.feed_forward_on_host(layer);
    const std::vector<Matrix> gate_and_up = binder.projections(
        layer, "ffn_gate_up_exps", {{"ffn_gate_exps", inner, {held}}, {"ffn_up_exps", inner, {held}}}, on_host, count);
    return {
        {gate_and_up[0]},
        {gate_and_up[1]},
        {binder.matrix(layer, "ffn_down_exps", inner, binder.width(), {.columns = {held}, .on_host = on_host}, count)}};
}

}  // namespace

Moe::Moe(Binder& binder, int32_t layer, const MoeOptions& options) {
    const int32_t count = binder.size("expert_count");
    const int32_t used = binder.size("expert_used_count");
    if (count > op::max_experts || used > std::min(count, op::max_used_experts)) {
        fail("the model uses {} of {} experts, and the limit is {} of {}", used, count, op::max_used_experts,
             op::max_experts);
    }
    const int32_t inner = inner_width_of(binder, layer, "expert_feed_forward_length", "ffn_down_exps");
    Range held = binder.slice(layer, inner, 1, {"ffn_down_exps"});
    if (options.shared_expert) {
        const int32_t shared_inner =
            inner_width_of(binder, layer, "expert_shared_feed_forward_length", "ffn_down_shexp");
        // Kernels are fastest where all experts have one width, so equal widths are cut alike.
        if (shared_inner == inner) held = binder.slice(layer, inner, 1, {"ffn_down_exps", "ffn_down_shexp"});
        const Range shared_held =
            shared_inner == inner ? held : binder.slice(layer, shared_inner, 1, {"ffn_down_shexp"});
        if (shared_held.count > 0) shared_ = bind_swiglu(binder, layer, "_shexp", shared_inner, shared_held, false);
    }
    if (held.count > 0) routed_ = bind_routed(binder, layer, count, inner, held);
    if (routed_.inner() == 0 && shared_.inner() == 0) return;

    router_ = {.linear = {binder.matrix(layer, "ffn_gate_inp", binder.width(), count)},
               .used = used,
               .renormalises = binder.metadata().find_flag(binder.key("expert_weights_norm")).value_or(true)};
    if (options.shared_expert) router_.shared_gate = binder.matrix(layer, "ffn_gate_inp_shexp", binder.width(), 1);
}

BlockOutput Moe::operator()(Builder& builder, Activations input) const {
    if (router_.used == 0) return {};
    const Address choices = builder.choices(router_.used + 1);
    builder.emit(op::Route{input, router_, choices});
    return op::Experts{input, choices, router_.experts(), router_.used, routed_, shared_};
}

}  // namespace quern::block
