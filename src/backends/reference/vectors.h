#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "backends/reference/batch.h"

namespace quern::reference {

inline double dot(std::span<const float> a, std::span<const float> b) {
    // With one sum, each addition would wait for the last, and the checks spend most of their time here.
    constexpr size_t ways = 8;
    double sums[ways] = {};
    const size_t whole = a.size() - a.size() % ways;
    for (size_t i = 0; i < whole; i += ways) {
#pragma GCC unroll 8
        for (size_t j = 0; j < ways; ++j) sums[j] += static_cast<double>(a[i + j]) * b[i + j];
    }
    for (size_t i = whole; i < a.size(); ++i) sums[0] += static_cast<double>(a[i]) * b[i];
    return std::reduce(sums, sums + ways);
}

inline double sigmoid(double x) {
    return 1 / (1 + std::exp(-x));
}

inline double silu(double x) {
    return x * sigmoid(x);
}

/// output = N(input; norm). They may be the same.
inline void normalise(const Batch& batch, const op::NormWeights& norm, std::span<const float> input,
                      std::span<float> output) {
    const auto weights = batch.weights(norm.weight, input.size());
    const double root_mean_square = std::sqrt(dot(input, input) / static_cast<double>(input.size()) + norm.epsilon);
    for (size_t i = 0; i < input.size(); ++i) output[i] = static_cast<float>(input[i] / root_mean_square * weights[i]);
}

}  // namespace quern::reference
