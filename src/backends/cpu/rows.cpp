// The operations that treat each row on its own, without a matrix.

#include <algorithm>

#include "backends/cpu/operations.h"

namespace quern::cpu {
namespace {

void normalise(const Context& context, const float* values, const op::NormWeights& norm, int32_t width, float* output) {
    context.kernels.normalise(values, context.floats(norm.weight), norm.epsilon, width, output);
}

}  // namespace

Work compute(const Context& context, const op::Norm& norm) {
    const int32_t width = norm.output.width;
    context.pool.run(context.row_count(), [&](int32_t row, int32_t /*thread*/) {
        float* residual = context.row({norm.residual, width}, row);
        if (norm.addend)
            std::transform(residual, residual + width, context.row({norm.addend, width}, row), residual, std::plus());
        if (norm.norm.weight) normalise(context, residual, norm.norm, width, context.row(norm.output, row));
    });
    return {"norm"};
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
