// op::Activation, numbered by activation_constant in backends/vulkan/constants.h.

const int SWIGLU = 0, CLAMPED_SWIGLU = 1, GEGLU = 2, RELU_SQUARED = 3, GELU = 4, EXACT_GELU = 5, NO_ACTIVATION = 6;

const float SWIGLU_LIMIT = 7, SWIGLU_SLOPE = 1.702;

bool is_gated(int function) { return function <= GEGLU; }

vec4 tanh_gelu(vec4 x) { return x * sigmoid(1.59576912 * (x + 0.044715 * x * x * x)); }

/// Abramowitz and Stegun's formula 26.2.17, which errs by less than 1e-7.
vec4 normal_distribution(vec4 x) {
    const vec4 t = 1 / (1 + 0.2316419 * abs(x));
    const vec4 tail = 0.39894228 * exp(-0.5 * x * x) * t * (0.31938153 + t * (-0.35656378 + t * (1.78147794 + t * (-1.82125598 + t * 1.33027443))));
    return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

/// `x` is the gate of a gated activation, and only such a one uses `up`.
vec4 activated(int function, vec4 x, vec4 up) {
    if (function == SWIGLU) return x * sigmoid(x) * up;
    if (function == CLAMPED_SWIGLU) {
        const vec4 clamped = min(x, SWIGLU_LIMIT);
        return clamped * sigmoid(SWIGLU_SLOPE * clamped) * (clamp(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1);
    }
    if (function == GEGLU) return tanh_gelu(x) * up;
    if (function == RELU_SQUARED) return mix(x * x, vec4(0), lessThan(x, vec4(0)));
    if (function == GELU) return tanh_gelu(x);
    if (function == EXACT_GELU) return x * normal_distribution(x);
    return x;
}

/// The same after the optional biases, of which these values take those from `first` on.
Run activated(int function, Run x, Run up, Address bias, Address up_bias, int first) {
    if (bias != 0) x += load_run(bias, first);
    if (up_bias != 0) up += load_run(up_bias, first);
    return Run(activated(function, x[0], up[0]), activated(function, x[1], up[1]));
}
