#pragma once

#include "backends/gpu/kernels/common.h"

namespace quern::gpu::kernels {

/// Abramowitz and Stegun's formula 26.2.17, which errs by less than 1e-7.
QUERN_DEVICE float normal_distribution(float x) {
    const float t = divide_fast(1, 1 + 0.2316419F * math::fabs(x));
    const float tail = 0.39894228F * exp_fast(-0.5F * x * x) * t *
                       (0.31938153F + t * (-0.35656378F + t * (1.78147794F + t * (-1.82125598F + t * 1.33027443F))));
    return x < 0 ? tail : 1 - tail;
}

QUERN_DEVICE float tanh_gelu(float x) {
    return x * sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
}

/// `values` are the gates of a gated activation, and only such a one uses `ups`. A NaN passes through the clamps.
template <int count>
QUERN_DEVICE Floats<count> activated(op::Activation function, Floats<count> values, const Floats<count>& ups) {
    const auto each = [&](auto formula) {
        QUERN_UNROLL
        for (int i = 0; i < count; ++i) values.at[i] = formula(values.at[i], ups.at[i]);
    };
    switch (function) {
        case op::Activation::swiglu:
            each([](float gate, float up) { return silu(gate) * up; });
            break;
        case op::Activation::clamped_swiglu:
            each([](float gate, float up) {
                const float clamped = smaller(op::swiglu_limit, gate);
                return clamped * sigmoid(op::swiglu_slope * clamped) *
                       (larger(smaller(op::swiglu_limit, up), -op::swiglu_limit) + 1);
            });
            break;
        case op::Activation::geglu:
            each([](float gate, float up) { return tanh_gelu(gate) * up; });
            break;
        case op::Activation::relu_squared:
            each([](float x, float /*up*/) { return x < 0 ? 0 : x * x; });
            break;
        case op::Activation::gelu:
            each([](float x, float /*up*/) { return tanh_gelu(x); });
            break;
        case op::Activation::exact_gelu:
            each([](float x, float /*up*/) { return x * normal_distribution(x); });
            break;
        case op::Activation::none:
            break;
    }
    return values;
}

/// The same after the biases, of which these values take those from `first` on.
template <int count>
QUERN_DEVICE Floats<count> activated(const ActivationArgs& activation, int first, Floats<count> values,
                                     Floats<count> ups) {
    if (activation.biases[0] != nullptr) values = plus(values, activation.biases[0] + first);
    if (activation.biases[1] != nullptr) ups = plus(ups, activation.biases[1] + first);
    return activated(activation.function, values, ups);
}

}  // namespace quern::gpu::kernels
