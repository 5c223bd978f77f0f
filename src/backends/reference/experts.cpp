#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/operations.h"
#include "backends/reference/vectors.h"
#include "base/fail.h"

namespace quern::reference {
namespace {

std::vector<double> products(const Batch& batch, const op::Linear& linear, int32_t first, int32_t count,
                             std::span<const float> input) {
    std::vector<float> weights(linear.matrix.columns);
    std::vector<double> sums;
    for (int32_t row = first; row < first + count; ++row) {
        dequantise_row(batch, linear.matrix, row, weights);
        sums.push_back(dot(weights, input) + bias_at(batch, linear.bias, row));
    }
    return sums;
}

/// sums += weight * the output of network `index` of `count`.
void add_network(const Batch& batch, const op::FeedForward& stack, int32_t index, int32_t count, double weight,
                 std::span<const float> input, std::span<double> sums) {
    const op::Activation activation = stack.activation;
    require_matching_gate(activation, stack.gate);
    const int32_t inner = stack.inner();
    const int32_t width = stack.down.matrix.rows / count;
    const auto ups = products(batch, stack.up, index * inner, inner, input);
    std::vector<float> hidden(inner);
    if (is_gated(activation)) {
        const auto gates = products(batch, stack.gate, index * inner, inner, input);
        for (int32_t i = 0; i < inner; ++i)
            hidden[i] = static_cast<float>(curve(activation, gates[i]) * gated_value(activation, ups[i]));
    } else {
        for (int32_t i = 0; i < inner; ++i) hidden[i] = static_cast<float>(curve(activation, ups[i]));
    }
    const auto outputs = products(batch, stack.down, index * width, width, hidden);
    for (int32_t i = 0; i < width; ++i) sums[i] += weight * outputs[i];
}

std::vector<double> scores_of(op::Scoring scoring, std::vector<double> values) {
    switch (scoring) {
        case op::Scoring::softmax: {
            const double largest = *std::max_element(values.begin(), values.end());
            for (double& value : values) value = std::exp(value - largest);
            const double total = std::accumulate(values.begin(), values.end(), 0.0);
            for (double& value : values) value /= total;
            return values;
        }
        case op::Scoring::sigmoid:
            for (double& value : values) value = sigmoid(value);
            return values;
    }
    fail("there is no scoring {}", static_cast<int32_t>(scoring));
}

}  // namespace

void compute(const Batch& batch, const op::Route& route) {
    const op::Router& router = route.router;
    for (size_t row = 0; row < batch.rows().size(); ++row) {
        const auto input = batch.row(route.input, row);
        const auto logits = products(batch, router.linear, 0, router.experts(), input);
        const auto scores = scores_of(router.scoring, logits);
        const auto merit = [&](int32_t expert) {
            return router.selection_bias ? scores[expert] + bias_at(batch, router.selection_bias, expert)
                                         : logits[expert];
        };
        std::vector<int32_t> order(logits.size());
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return merit(a) > merit(b); });
        double total = 0;
        for (int32_t i = 0; i < router.used; ++i) total += scores[order[i]];
        const auto choices = batch.row<op::Choice>(route.choices, row, router.used + 1);
        for (int32_t i = 0; i < router.used; ++i) {
            double weight = scores[order[i]] / (router.renormalises ? total + op::least_score_sum : 1) * router.scale;
            if (router.expert_scales) weight *= batch.weights(router.expert_scales, router.experts())[order[i]];
            choices[i] = {order[i], static_cast<float>(weight)};
        }
        const double shared_weight =
            router.shared_gate.data ? sigmoid(products(batch, {router.shared_gate}, 0, 1, input)[0]) : 1;
        choices[router.used] = {0, static_cast<float>(shared_weight)};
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
        join_residual(batch, op.residual, row, sums.size(), [&](std::span<float> values) {
            for (size_t i = 0; i < sums.size(); ++i) values[i] += static_cast<float>(sums[i]);
        });
    }
}

}  // namespace quern::reference
