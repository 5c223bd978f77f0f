#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/int8_products.h"
#include "backends/cpu/operations.h"

namespace quern::cpu {
namespace {

/// The input of a product, quantised into the workspace and cut into groups of rows.
class Input {
public:
    Input(const Context& context, const Activations& values, int32_t rows)
        : context_(context), values_(context.floats(values.data)), columns_(values.width), rows_(rows) {
        context.pool.run(rows, [&](int32_t row, int32_t /*thread*/) {
            context.kernels.quantise(values_ + int64_t{row} * columns_, columns_,
                                     runs_of(row / group_rows) + row % group_rows, group(row / group_rows).rows);
        });
    }

    /// Calls `task(group, its first row, tile, scratch)` for every group and each of `tiles`.
    template <class Task>
    void for_each(int32_t tiles, const Task& task) const {
        context_.pool.run(ceil_div(rows_, group_rows) * tiles, [&](int32_t index, int32_t thread) {
            task(group(index / tiles), index / tiles * group_rows, index % tiles, context_.scratch_of(thread));
        });
    }

    Work work(const char* name, std::span<const PackedMatrix> matrices) const {
        Work work{name};
        for (const PackedMatrix& matrix : matrices) {
            work.bytes += static_cast<double>(matrix.bytes());
            work.flops += 2.0 * rows_ * matrix.rows * matrix.columns;
        }
        return work;
    }

private:
    QuantisedRun* runs_of(int64_t index) const {
        return reinterpret_cast<QuantisedRun*>(context_.workspace) + index * group_rows * (columns_ / 32);
    }

    RowGroup group(int32_t index) const {
        return {values_ + int64_t{index} * group_rows * columns_, runs_of(index),
                std::min(group_rows, rows_ - index * group_rows)};
    }

    const Context& context_;
    const float* values_;
    int32_t columns_;
    int32_t rows_;
};

/// Stores or adds the products side by side in `output`.
template <bool adds>
Work project_into(const char* name, const Context& context, const Input& input, std::span<const PackedMatrix> matrices,
                  float* values, int32_t width) {
    int32_t tiles = 0;
    for (const PackedMatrix& matrix : matrices) tiles += matrix.tiles();
    input.for_each(tiles, [&](const RowGroup& group, int64_t first_row, int32_t tile, float* sums) {
        const PackedMatrix* matrix = matrices.data();
        float* destination = values + first_row * width;
        for (; tile >= matrix->tiles(); ++matrix) {
            tile -= matrix->tiles();
            destination += matrix->rows;
        }
        context.kernels.multiply(*matrix, tile, group, sums);
        const int32_t count = std::min(tile_rows, matrix->rows - tile * tile_rows);
        destination += int64_t{tile} * tile_rows;
        for (int32_t row = 0; row < group.rows; ++row, destination += width, sums += tile_rows) {
            for (int32_t i = 0; i < count; ++i) destination[i] = adds ? destination[i] + sums[i] : sums[i];
        }
    });
    return input.work(name, matrices);
}

/// The same for a product that may be made in int8.
template <bool adds>
Work project_dense(const char* name, const Context& context, const Activations& input,
                   std::span<const PackedMatrix> matrices, float* values, int32_t width, bool sensitive) {
    if (context.int8_kernels != nullptr && !sensitive)
        return project_in_int8(context, input, matrices, values, width, adds);
    return project_into<adds>(name, context, {context, input, context.row_count()}, matrices, values, width);
}

/// Steps 1 to 3 of op::Router for one row. It overwrites the logits.
void choose_experts(const Context& context, const op::Router& router, float* logits, op::Choice* choices) {
    const int32_t experts = router.experts();
    for (int32_t i = 0; i < experts && router.linear.bias; ++i) logits[i] += context.floats(router.linear.bias)[i];
    const float largest = *std::max_element(logits, logits + experts);
    float denominator = 1;
    const auto score = [&](float logit) {
        switch (router.scoring) {
            case op::Scoring::sigmoid:
                return 1 / (1 + std::exp(-logit));
            case op::Scoring::softmax:
                break;
        }
        return std::exp(logit - largest) / denominator;
    };
    // Renormalising cancels the softmax's denominator, unless the scores meet a bias first.
    if (router.scoring == op::Scoring::softmax && (router.selection_bias || !router.renormalises)) {
        denominator =
            std::accumulate(logits, logits + experts, 0.0F, [&](float sum, float logit) { return sum + score(logit); });
    }
    float biased[op::max_experts];
    float* merits = router.selection_bias ? biased : logits;
    for (int32_t i = 0; i < experts && router.selection_bias; ++i)
        biased[i] = score(logits[i]) + context.floats(router.selection_bias)[i];
    float total = 0;
    for (int32_t i = 0; i < router.used; ++i) {
        const auto best = static_cast<int32_t>(std::max_element(merits, merits + experts) - merits);
        choices[i] = {best, score(logits[best])};
        total += choices[i].weight;
        merits[best] = -INFINITY;
    }
    for (op::Choice& choice : std::span(choices, router.used)) {
        if (router.renormalises) choice.weight /= total + op::least_score_sum;
        choice.weight *= router.scale;
        if (router.expert_scales) choice.weight *= context.floats(router.expert_scales)[choice.expert];
    }
}

}  // namespace

void linear_tile(const Context& context, const op::Linear& linear, int32_t tile, const RowGroup& group, float* sums) {
    context.kernels.multiply(context.packed(linear.matrix), tile, group, sums);
    if (!linear.bias) return;
    const float* bias = context.floats(linear.bias) + int64_t{tile} * tile_rows;
    for (int64_t row = 0; row < group.rows; ++row)
        context.kernels.add_scaled(sums + row * tile_rows, 1, bias, tile_rows);
}

void activated_tile(const Context& context, op::Activation activation, const op::Linear& gate, const op::Linear& up,
                    int32_t tile, const RowGroup& group, float* sums) {
    float* ups = sums + ptrdiff_t{group_rows} * tile_rows;
    linear_tile(context, is_gated(activation) ? gate : up, tile, group, sums);
    if (is_gated(activation)) linear_tile(context, up, tile, group, ups);
    context.kernels.activate(activation, sums, ups, group.rows * tile_rows);
}

uint64_t product_workspace(int32_t rows, int32_t columns) {
    return sizeof(QuantisedRun) * rows * (columns / 32);
}

Work compute(const Context& context, const op::Embed& embed) {
    const PackedMatrix table = context.packed(embed.table);
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        const int32_t token = context.rows[row].token_among(context.device.at<int32_t>(embed.drafts));
        context.kernels.decode_row(table, token, context.row({embed.residual, table.columns}, row));
    });
    return {"embed"};
}

Work compute(const Context& context, const op::Project& project) {
    PackedMatrix matrices[op::max_joined_matrices];
    for (int32_t i = 0; i < project.count; ++i) matrices[i] = context.packed(project.matrices[i]);
    return project_dense<false>("project", context, project.input, std::span(matrices, project.count),
                                context.floats(project.output.data), project.output.width, project.sensitive);
}

Work compute(const Context& context, const op::GateUp& gate_up) {
    if (context.int8_kernels != nullptr) return gate_up_in_int8(context, gate_up);
    const PackedMatrix matrices[]{context.packed(gate_up.up.matrix), context.packed(gate_up.gate.matrix)};
    const Input input(context, gate_up.input, context.row_count());
    float* const output = context.floats(gate_up.output.data);
    input.for_each(matrices[0].tiles(), [&](const RowGroup& group, int64_t first_row, int32_t tile, float* sums) {
        activated_tile(context, gate_up.activation, gate_up.gate, gate_up.up, tile, group, sums);
        for (int64_t row = 0; row < group.rows; ++row) {
            std::copy_n(sums + row * tile_rows, tile_rows,
                        output + (first_row + row) * gate_up.output.width + int64_t{tile} * tile_rows);
        }
    });
    return input.work("gate_up", std::span(matrices, is_gated(gate_up.activation) ? 2 : 1));
}

uint64_t project_add_workspace(int32_t rows, const op::ProjectAdd& project_add) {
    const uint64_t kept = project_add.residual.post_norm.weight ? project_add.linear.matrix.rows : 0;
    return product_workspace(rows, project_add.input.width) + sizeof(float) * rows * kept;
}

Work compute(const Context& context, const op::ProjectAdd& project_add) {
    const op::Residual& residual = project_add.residual;
    const Address bias = project_add.linear.bias;
    const PackedMatrix matrix = context.packed(project_add.linear.matrix);
    const int32_t width = matrix.rows;
    const Activations& input = project_add.input;
    // A post-norm needs whole rows of the product before any of it is added.
    const bool keeps = static_cast<bool>(residual.post_norm.weight);
    auto* kept = reinterpret_cast<float*>(context.workspace + product_workspace(context.row_count(), matrix.columns));
    const Work work =
        keeps ? project_dense<false>("project_add", context, input, {&matrix, 1}, kept, width, project_add.sensitive)
              : project_dense<true>("project_add", context, input, {&matrix, 1}, context.floats(residual.stream), width,
                                    project_add.sensitive);
    if (residual.only_adds() && !bias && !residual.next_norm.weight) return work;
    join_residual(context, residual, width, [&](int64_t row, float* sums) {
        if (keeps) context.kernels.add_scaled(sums, 1, kept + row * width, width);
        if (bias) context.kernels.add_scaled(sums, 1, context.floats(bias), width);
    });
    return work;
}

uint64_t route_workspace(int32_t rows, const op::Route& route) {
    return product_workspace(rows, route.input.width) + sizeof(float) * rows * (route.router.experts() + 1);
}

Work compute(const Context& context, const op::Route& route) {
    const op::Router& router = route.router;
    const PackedMatrix matrices[]{context.packed(router.linear.matrix), context.packed(router.shared_gate)};
    const bool gates_shared = static_cast<bool>(router.shared_gate.data);
    const int32_t experts = router.experts();
    auto* all = reinterpret_cast<float*>(context.workspace + product_workspace(context.row_count(), route.input.width));
    const Work work = project_into<false>("route", context, {context, route.input, context.row_count()},
                                          std::span(matrices, gates_shared ? 2 : 1), all, experts + 1);
    context.pool.run(context.row_count(), [&](int64_t row, int32_t /*thread*/) {
        float* logits = all + row * (experts + 1);
        op::Choice* choices = context.device.at<op::Choice>(route.choices) + row * (router.used + 1);
        choices[router.used] = {0, gates_shared ? 1 / (1 + std::exp(-logits[experts])) : 1};
        choose_experts(context, router, logits, choices);
    });
    return work;
}

Work compute(const Context& context, const op::Head& head) {
    const PackedMatrix matrix = context.packed(head.matrix);
    const Activations hidden{head.hidden, matrix.columns};
    const auto outputs = static_cast<int32_t>(context.output_rows.size());
    for (int32_t i = 0; i < outputs; ++i) {
        float* values = context.row(hidden, i);
        std::copy_n(context.row({head.residual, hidden.width}, context.output_rows[i]), hidden.width, values);
        if (head.norm.weight)
            context.kernels.normalise(values, context.floats(head.norm.weight), head.norm.epsilon, hidden.width,
                                      values);
    }
    if (!head.logits) return {"head"};
    return project_into<false>("head", context, {context, hidden, outputs}, {&matrix, 1}, context.floats(head.logits),
                               matrix.rows);
}

}  // namespace quern::cpu
