// The operations that only the vision encoder needs.

#include <numbers>
#include <numeric>

#include "backends/reference/operations.h"
#include "backends/reference/vectors.h"

namespace quern::reference {

void compute(const Batch& batch, const op::LayerNorm& norm) {
    const size_t width = norm.output.width;
    for (size_t row = 0; row < batch.rows().size(); ++row) {
        const auto residual = batch.row(norm.residual, row, width);
        for (size_t i = 0; i < width && norm.shift; ++i) residual[i] += batch.weights(norm.shift, width)[i];
        if (!norm.norm.weight) continue;
        const auto output = batch.row(norm.output, row);
        const double mean = std::accumulate(residual.begin(), residual.end(), 0.0) / static_cast<double>(width);
        for (size_t i = 0; i < width; ++i) output[i] = static_cast<float>(residual[i] - mean);
        normalise(batch, norm.norm, output, output);
        for (size_t i = 0; i < width; ++i) output[i] += batch.weights(norm.bias, width)[i];
    }
}

void compute(const Batch& batch, const op::Gelu& gelu) {
    const auto bias = batch.weights(gelu.bias, gelu.input.width);
    for (size_t row = 0; row < batch.rows().size(); ++row) {
        for (size_t i = 0; i < bias.size(); ++i) {
            const double x = batch.row(gelu.input, row)[i] + bias[i];
            const double curve = gelu.exact ? std::erf(x / std::numbers::sqrt2)
                                            : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
            batch.row(gelu.output, row)[i] = static_cast<float>(x * (1 + curve) / 2);
        }
    }
}

}  // namespace quern::reference
