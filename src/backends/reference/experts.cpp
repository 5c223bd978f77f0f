#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/operations.h"
#include "backends/reference/vectors.h"
#include "base/fail.h"

namespace quern::reference {
namespace {

std::vector<double> products(const Batch& batch, const Matrix& matrix, int32_t first, int32_t count,
                             std::span<const float> input) {
    std::vector<float> weights(matrix.columns);
    std::vector<double> sums;
    for (int32_t row = first; row < first + count; ++row) {
        dequantise_row(batch, matrix, row, weights);
        sums.push_back(dot(weights, input));
    }
    return sums;
}

/// sums += weight * the output of network `index` of `count`.
void add_network(const Batch& batch, const op::FeedForward& stack, int32_t index, int32_t count, double weight,
                 std::span<const float> input, std::span<double> sums) {
    const int32_t inner = stack.gate.rows / count;
    const int32_t width = stack.down.rows / count;
    const auto gates = products(batch, stack.gate, index * inner, inner, input);
    const auto ups = products(batch, stack.up, index * inner, inner, input);
    std::vector<float> hidden(inner);
    for (int32_t i = 0; i < inner; ++i) hidden[i] = static_cast<float>(silu(gates[i]) * ups[i]);
    const auto outputs = products(batch, stack.down, index * width, width, hidden);
    for (int32_t i = 0; i < width; ++i) sums[i] += weight * outputs[i];
}

}  // namespace

void compute(const Batch& batch, const op::Route& route) {
    for (size_t row = 0; row < batch.rows().size(); ++row) {
        const auto input = batch.row(route.input, row);
        const auto logits = products(batch, route.router, 0, route.router.rows, input);
        std::vector<int32_t> order(logits.size());
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
        const auto power = [&](int32_t rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
        double total = 0;
        for (int32_t i = 0; i < route.used; ++i) total += power(i);
        const auto choices = batch.row<op::Choice>(route.choices, row, route.used + 1);
        for (int32_t i = 0; i < route.used; ++i) choices[i] = {order[i], static_cast<float>(power(i) / total)};
        choices[route.used] = {0, static_cast<float>(sigmoid(products(batch, route.shared_gate, 0, 1, input)[0]))};
    }
}

void compute(const Batch& batch, const op::Experts& op) {
    for (size_t row = 0; row < batch.rows().size(); ++row) {
        const auto choices = batch.row<const op::Choice>(op.choices, row, op.used + 1);
        std::vector<double> sums(op.input.width);
        for (int32_t i = op.first_choice(); i < op.end_choice(); ++i) {
            const auto [expert, weight] = choices[i];
            if (expert < 0 || expert >= op.count) fail("there is no expert {} among {}", expert, op.count);
            add_network(batch, i < op.used ? op.routed : op.shared, expert, i < op.used ? op.count : 1, weight,
                        batch.row(op.input, row), sums);
        }
        const auto residual = batch.row(op.residual, row, op.input.width);
        for (size_t i = 0; i < sums.size(); ++i) residual[i] += static_cast<float>(sums[i]);
    }
    if (op.next_norm.weight) compute(batch, op::Norm{op.residual, op.next_norm, op.normed});
}

}  // namespace quern::reference
