#include <algorithm>
#include <cmath>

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

}  // namespace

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
    return project_into<false>("project", context, {context, project.input, context.row_count()},
                               std::span(matrices, project.count), context.floats(project.output.data),
                               project.output.width);
}

Work compute(const Context& context, const op::GateUp& gate_up) {
    const PackedMatrix matrices[]{context.packed(gate_up.gate), context.packed(gate_up.up)};
    const Input input(context, gate_up.input, context.row_count());
    float* const output = context.floats(gate_up.output.data);
    input.for_each(matrices[0].tiles(), [&](const RowGroup& group, int64_t first_row, int32_t tile, float* gates) {
        float* ups = gates + ptrdiff_t{group_rows} * tile_rows;
        context.kernels.multiply(matrices[0], tile, group, gates);
        context.kernels.multiply(matrices[1], tile, group, ups);
        context.kernels.swiglu(gates, ups, group.rows * tile_rows);
        for (int64_t row = 0; row < group.rows; ++row) {
            std::copy_n(gates + row * tile_rows, tile_rows,
                        output + (first_row + row) * gate_up.output.width + int64_t{tile} * tile_rows);
        }
    });
    return input.work("gate_up", matrices);
}

Work compute(const Context& context, const op::ProjectAdd& project_add) {
    const PackedMatrix matrix = context.packed(project_add.matrix);
    const Work work = project_into<true>("project_add", context, {context, project_add.input, context.row_count()},
                                         {&matrix, 1}, context.floats(project_add.residual), matrix.rows);
    if (project_add.next_norm.weight)
        compute(context, op::Norm{project_add.residual, project_add.next_norm, project_add.normed});
    return work;
}

uint64_t route_workspace(int32_t rows, const op::Route& route) {
    return product_workspace(rows, route.input.width) + sizeof(float) * rows * (route.router.rows + 1);
}

Work compute(const Context& context, const op::Route& route) {
    const PackedMatrix matrices[]{context.packed(route.router), context.packed(route.shared_gate)};
    const int32_t experts = route.router.rows;
    auto* all = reinterpret_cast<float*>(context.workspace + product_workspace(context.row_count(), route.input.width));
    const Work work =
        project_into<false>("route", context, {context, route.input, context.row_count()}, matrices, all, experts + 1);
    context.pool.run(context.row_count(), [&](int64_t row, int32_t /*thread*/) {
        float* logits = all + row * (experts + 1);
        op::Choice* choices = context.device.at<op::Choice>(route.choices) + row * (route.used + 1);
        choices[route.used] = {0, 1 / (1 + std::exp(-logits[experts]))};
        const float largest = *std::max_element(logits, logits + experts);
        float total = 0;
        for (int32_t i = 0; i < route.used; ++i) {
            float* best = std::max_element(logits, logits + experts);
            choices[i] = {static_cast<int32_t>(best - logits), std::exp(*best - largest)};
            total += choices[i].weight;
            *best = -INFINITY;
        }
        for (int32_t i = 0; i < route.used; ++i) choices[i].weight /= total;
    });
    return work;
}

Work compute(const Context& context, const op::Head& head) {
    const PackedMatrix matrix = context.packed(head.matrix);
    const Activations hidden{head.hidden, matrix.columns};
    const auto outputs = static_cast<int32_t>(context.output_rows.size());
    for (int32_t i = 0; i < outputs; ++i) {
        context.kernels.normalise(context.row({head.residual, hidden.width}, context.output_rows[i]),
                                  context.floats(head.norm.weight), head.norm.epsilon, hidden.width,
                                  context.row(hidden, i));
    }
    if (!head.logits) return {"head"};
    return project_into<false>("head", context, {context, hidden, outputs}, {&matrix, 1}, context.floats(head.logits),
                               matrix.rows);
}

}  // namespace quern::cpu
