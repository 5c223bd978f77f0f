#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/reference/operations.h"
#include "backends/reference/vectors.h"
#include "base/fail.h"

namespace quern::reference {

double curve(op::Activation activation, double x) {
    using enum op::Activation;
    switch (activation) {
        case swiglu:
            return silu(x);
        case clamped_swiglu:
            x = std::min<double>(x, op::swiglu_limit);
            return x * sigmoid(op::swiglu_slope * x);
        case geglu:
        case gelu:
            return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
        case exact_gelu:
            return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
        case relu_squared:
            return x < 0 ? 0 : x * x;
        case none:
            return x;
    }
    fail("there is no activation {}", static_cast<int32_t>(activation));
}

double gated_value(op::Activation activation, double up) {
    if (activation != op::Activation::clamped_swiglu) return up;
    return std::clamp<double>(up, -op::swiglu_limit, op::swiglu_limit) + 1;
}

void require_matching_gate(op::Activation activation, const op::Linear& gate) {
    if (is_gated(activation) == static_cast<bool>(gate.matrix.data)) return;
    fail("activation {} {}", static_cast<int32_t>(activation), gate.matrix.data ? "takes no gate" : "needs a gate");
}

}  // namespace quern::reference
