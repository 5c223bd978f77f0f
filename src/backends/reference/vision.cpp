// The operation that only the vision encoder needs.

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

}  // namespace quern::reference
