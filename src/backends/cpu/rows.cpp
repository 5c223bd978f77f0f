// The operations that treat each row on its own, without a matrix.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/operations.h"

namespace quern::cpu {
namespace {

void normalise(const Context& context, const float* values, const op::NormWeights& norm, int32_t width, float* output) {
    context.kernels.normalise(values, context.floats(norm.weight), norm.epsilon, width, output);
}

void add(float* sums, const float* added, int32_t width) {
    std::transform(sums, sums + width, added, sums, std::plus());
}

}  // namespace

Work compute(const Context& context, const op::Norm& norm) {
    const int32_t width = norm.output.width;
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        float* residual = context.row({norm.residual, width}, row);
        if (norm.addend) add(residual, context.row({norm.addend, width}, row), width);
        if (norm.norm.weight) normalise(context, residual, norm.norm, width, context.row(norm.output, row));
    });
    return {"norm"};
}

Work compute(const Context& context, const op::Reduce& reduce) {
    const int32_t width = reduce.output.width;
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        float* residual = context.row({reduce.residual, width}, row);
        for (const Address part : std::span(reduce.parts, reduce.count))
            add(residual, context.row({part, width}, row), width);
        std::fill_n(context.row({reduce.spent, width}, row), width, 0.0F);
        if (reduce.norm.weight) normalise(context, residual, reduce.norm, width, context.row(reduce.output, row));
    });
    return {"reduce_add_norm"};
}

Work compute(const Context& context, const op::LayerNorm& norm) {
    const int32_t width = norm.output.width;
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        float* residual = context.row({norm.residual, width}, row);
        if (norm.shift) add(residual, context.floats(norm.shift), width);
        if (!norm.norm.weight) return;
        float* output = context.row(norm.output, row);
        const float mean = std::reduce(residual, residual + width) / static_cast<float>(width);
        std::transform(residual, residual + width, output, [&](float value) { return value - mean; });
        normalise(context, output, norm.norm, width, output);
        add(output, context.floats(norm.bias), width);
    });
    return {"layer_norm"};
}

Work compute(const Context& context, const op::Gelu& gelu) {
    const float* bias = context.floats(gelu.bias);
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        const float* input = context.row(gelu.input, row);
        std::transform(input, input + gelu.input.width, bias, context.row(gelu.output, row),
                       [&](float value, float added) {
                           const float x = value + added;
                           return gelu.exact ? x * std::erfc(-0.70710678F * x) / 2
                                             : x / (1 + std::exp(-1.59576912F * (x + 0.044715F * x * x * x)));
                       });
    });
    return {"gelu"};
}

Work compute(const Context& context, const op::JoinHidden& join) {
    const int32_t width = join.output.width / 2;
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        const BatchSpan& span = context.spans[context.rows[row].span];
        float* output = context.row(join.output, row);
        normalise(context, context.row({join.embedded, width}, row), join.embedded_norm, width, output);
        output += width;
        if (row == span.first_row && span.past == 0) {
            std::fill_n(output, width, 0.0F);
            return;
        }
        const float* before = row > span.first_row ? context.row({join.residual, width}, row - 1)
                                                   : context.floats(join.carried + span.slot * join.slot_stride);
        normalise(context, before, join.final_norm, width, output);
        normalise(context, output, join.hidden_norm, width, output);
    });
    return {"join_hidden"};
}

Work compute(const Context& context, const op::Carry& carry) {
    for (const BatchSpan& span : context.spans) {
        if (span.kept() == 0) continue;
        std::copy_n(context.row({carry.residual, carry.width}, span.first_row + span.kept() - 1), carry.width,
                    context.floats(carry.carried + span.slot * carry.slot_stride));
    }
    return {"carry"};
}

Work compute(const Context& context, const op::Clear& clear) {
    std::fill_n(context.floats(clear.plain), context.rows.size() * clear.width, 0.0F);
    return {"clear"};
}

Work compute(const Context& context, const op::Pack& pack) {
    std::copy_n(context.floats(pack.plain), context.rows.size() * pack.packed.width, context.floats(pack.packed.data));
    return {"pack"};
}

Work compute(const Context& context, const op::Unpack& unpack) {
    std::copy_n(context.floats(unpack.packed.data), context.rows.size() * unpack.packed.width,
                context.floats(unpack.plain));
    return {"unpack"};
}

}  // namespace quern::cpu
