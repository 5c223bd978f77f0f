#include "models/blocks/mlp.h"

#include "base/fail.h"

namespace quern::block {

op::FeedForward bind_swiglu(Binder& binder, int32_t layer, std::string_view suffix, int32_t inner, Range held,
                            bool on_host) {
    const auto named = [&](std::string_view role) { return fmt::format("ffn_{}{}", role, suffix); };
    const int32_t width = binder.width();
    return {{binder.matrix(layer, named("gate"), width, inner, {.rows = {held}, .on_host = on_host})},
            {binder.matrix(layer, named("up"), width, inner, {.rows = {held}, .on_host = on_host})},
            {binder.matrix(layer, named("down"), inner, width, {.columns = {held}, .on_host = on_host})}};
}

Mlp::Mlp(Binder& binder, int32_t layer) {
    if (binder.metadata().find_integer(binder.key("expert_count")).value_or(0) > 0)
        fail("the architecture {} is not supported with experts", binder.weights().file().architecture());
    const int32_t inner = binder.size("feed_forward_length");
    const Range held = binder.slice(layer, inner, 1, {"ffn_down"});
    if (held.count > 0) weights_ = bind_swiglu(binder, layer, "", inner, held, binder.feed_forward_on_host(layer));
}

BlockOutput Mlp::operator()(Builder& builder, Activations input) const {
    if (weights_.inner() == 0) return {};
    const Activations inner = builder.mixed(weights_.inner());
    builder.emit(op::GateUp{input, weights_.gate, weights_.up, inner, weights_.activation});
    return op::ProjectAdd{inner, weights_.down};
}

}  // namespace quern::block
