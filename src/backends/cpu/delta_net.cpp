#include <new>

#include "backends/cpu/operations.h"

namespace quern::cpu {
namespace {

/// Turning the state for the chunked form costs about as much as this many tokens.
constexpr int32_t least_chunked_rows = 16;

}  // namespace

Work compute(const Context& context, const op::DeltaNet& delta_net) {
    const int32_t heads = delta_net.value_heads;
    const int64_t keys = int64_t{delta_net.key_heads} * delta_head_size;
    const int64_t values = int64_t{heads} * delta_head_size;
    context.pool.run(static_cast<int32_t>(context.spans.size()) * heads, [&](int32_t index, int32_t thread) {
        const BatchSpan& span = context.spans[index / heads];
        const int32_t rows = delta_net.output.data ? span.rows : span.kept();
        if (rows == 0) return;
        const int64_t head = index % heads;
        const int64_t key_column = head / delta_net.key_repeats % delta_net.key_heads * delta_head_size;
        const int64_t columns[]{key_column, keys + key_column, 2 * keys + head * delta_head_size};
        const float* input = context.row(delta_net.input, span.first_row);
        const float* conv = context.floats(delta_net.conv);
        DeltaTask task{
            .streams = {input + columns[0], input + columns[1], input + columns[2]},
            .gates = input + columns[2] + values,
            .decay_input = input + 2 * (keys + values) + head,
            .strength_input = input + 2 * (keys + values) + heads + head,
            .input_stride = delta_net.input.width,
            .taps = {conv + delta_conv_taps * columns[0], conv + delta_conv_taps * columns[1],
                     conv + delta_conv_taps * columns[2]},
            .decay_rate = context.floats(delta_net.decay_rate)[head],
            .decay_bias = context.floats(delta_net.decay_bias)[head],
            .norm_weight = context.floats(delta_net.norm.weight),
            .epsilon = delta_net.norm.epsilon,
            .state = context.device.at<DeltaHeadState>(delta_net.states + span.slot * delta_net.slot_stride) + head,
            .rows = rows,
            .output_stride = delta_net.output.width};
        if (delta_net.output.data) task.output = context.row(delta_net.output, span.first_row) + head * delta_head_size;
        if (span.kept() == 0) {
            task.state = new (context.scratch_of(thread) + recurrence_scratch_floats) DeltaHeadState(*task.state);
        }
        if (span.past == 0) *task.state = {};
        const bool chunked = context.kind == RowKind::prompt && span.rows >= least_chunked_rows;
        (chunked ? context.kernels.delta_chunks : context.kernels.delta_recurrence)(task, context.scratch_of(thread));
    });
    return {"delta_net", 2.0 * sizeof(DeltaHeadState) * heads * static_cast<double>(context.spans.size())};
}

}  // namespace quern::cpu
