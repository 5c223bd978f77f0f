#pragma once

#include <cstdint>

#include "models/binder.h"
#include "models/builder.h"

namespace quern::block {

struct MoeOptions {
    /// One more MLP, which every row takes, weighted by a sigmoid gate.
    bool shared_expert = false;
};

/// A mixture of SwiGLU experts under a softmax router. Every expert is sliced by inner channel.
class Moe {
public:
    Moe(Binder& binder, int32_t layer, const MoeOptions& options = {});

    BlockOutput operator()(Builder& builder, Activations input) const;

private:
    op::Router router_;
    op::FeedForward routed_;
    op::FeedForward shared_;
};

}  // namespace quern::block
