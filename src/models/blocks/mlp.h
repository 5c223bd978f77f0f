#pragma once

#include <cstdint>
#include <string_view>

#include "models/binder.h"
#include "models/builder.h"

namespace quern::block {

/// Places the `held` inner channels of the matrices ffn_gate, ffn_up and ffn_down, whose names end in `suffix`.
op::FeedForward bind_swiglu(Binder& binder, int32_t layer, std::string_view suffix, int32_t inner, Range held,
                            bool on_host);

/// down (SiLU(gate x) * (up x)). It is sliced by inner channel.
class Mlp {
public:
    Mlp(Binder& binder, int32_t layer);

    BlockOutput operator()(Builder& builder, Activations input) const;

private:
    op::FeedForward weights_;
};

}  // namespace quern::block
