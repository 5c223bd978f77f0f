// The launches of the shaders that give each row a block.

#include "backends/gpu/row_args.h"
#include "backends/vulkan/constants.h"

namespace quern::gpu {
namespace {

enum class RowJob : int32_t {
    head_norm,
    join_hidden,
    carry,
    clear,
    pack,
    unpack,
    layer_norm,
    group_norm,
    soft_cap,
    copy_columns
};

struct RowOperands {
    const void* table = nullptr;
    const float* plain = nullptr;
    const float* other = nullptr;
    const float* carried = nullptr;
    int64_t slot_floats = 0;
    RmsNorm norms[3];
    InputRows input;
    OutputRows output;
    int32_t width = 0;
};

Launch launch_rows(const char* name, RowJob job, const Batch& batch, const RowOperands& operands, Grid grid,
                   double bytes_for_value = 0) {
    Launch result =
        launch(name, {Shader::rows, 256, {static_cast<int32_t>(job)}},
               Arguments(batch.counts, batch.spans, operands.table, operands.plain, operands.other, operands.carried,
                         operands.norms[0].weight, operands.norms[1].weight, operands.norms[2].weight,
                         operands.input.values, operands.input.runs, operands.output.values, 4 * operands.slot_floats,
                         operands.norms[0].epsilon, operands.norms[1].epsilon, operands.norms[2].epsilon,
                         operands.width, operands.output.stride, int32_t{operands.output.small_batch}),
               folded(grid));
    result.bytes = bytes_for_value * grid.x * operands.width;
    return result;
}

Launch launch_sample(const char* name, const SampleArgs& sample, bool samples) {
    return launch(name, {Shader::sample, logit_run, {samples, sample.vocabulary}},
                  Arguments(sample.batch.counts, sample.logits, sample.requests, sample.adjustments, sample.masks,
                            sample.tokens, sample.adjusted, sample.maxima),
                  {samples ? 1 : sample.runs(), sample.batch.shape.outputs});
}

Launch row_launch(const AddAndNormArgs& args) {
    const bool adds = args.addend.values != nullptr;
    Launch result =
        launch(adds ? "add_norm" : "norm",
               {Shader::add_norm, residual_threads(args.addend), residual_constants(args.residual, {})},
               Arguments(args.batch.counts, args.addend.values, args.bias, args.residual.stream,
                         args.residual.post_norm.weight, args.residual.next_norm.weight, args.residual.normed.values,
                         args.residual.normed.runs, args.residual.scale, args.addend.width, args.addend.stride,
                         int32_t{args.addend.small_batch}, args.parts, args.batch.shape.rows),
               folded({args.batch.shape.rows}));
    result.bytes = (adds ? 12.0 : 6.0) * args.batch.shape.rows * args.addend.width;
    return result;
}

Launch row_launch(const ReduceArgs& args) {
    const auto& parts = args.parts;
    const ResidualArgs& residual = args.residual;
    if (const PushArgs& push = args.push; args.pushes()) {
        if (push.target_count != 1 || push.targets[0] != push.board)
            fail("Vulkan pushes only to a board that all share");
        return launch(args.name(),
                      {Shader::push_reduce, 256, residual_constants(residual, {args.count, push.own_part})},
                      Arguments(args.batch.counts, push.own_values, push.board, push.turns, push.alarm, args.spent,
                                residual.stream, residual.post_norm.weight, residual.next_norm.weight,
                                residual.normed.values, residual.normed.runs, residual.scale, residual.normed.width,
                                op::Push::place_words(residual.normed.width), push.most_polls),
                      {args.batch.shape.rows});
    }
    return launch(args.name(),
                  {Shader::reduce, 256, residual_constants(residual, {args.count, args.stride, args.in_f32})},
                  Arguments(args.batch.counts, parts[0], parts[1], parts[2], parts[3], parts[4], parts[5], parts[6],
                            parts[7], args.spent, residual.stream, residual.post_norm.weight, residual.next_norm.weight,
                            residual.normed.values, residual.normed.runs, residual.scale, residual.normed.width),
                  {args.batch.shape.rows});
}

Launch row_launch(const AddNormedPairArgs& args) {
    const ResidualArgs& residual = args.residual;
    Launch result =
        launch("add_normed_pair", {Shader::add_normed_pair, 256, residual_constants(residual, {})},
               Arguments(args.batch.counts, args.parts[0], args.parts[1], args.norms[0].weight, args.norms[1].weight,
                         residual.stream, residual.post_norm.weight, residual.next_norm.weight, residual.normed.values,
                         residual.normed.runs, args.norms[0].epsilon, args.norms[1].epsilon, residual.scale,
                         residual.normed.width),
               folded({args.batch.shape.rows}));
    result.bytes = args.bytes();
    return result;
}

Launch row_launch(const LayerNormArgs& args) {
    return launch_rows("layer_norm", RowJob::layer_norm, args.batch,
                       {.plain = args.residual,
                        .other = args.shift,
                        .norms = {args.norm, {args.bias}},
                        .input = args.output,
                        .width = args.output.width},
                       {args.batch.shape.rows});
}

Launch row_launch(const ActivateArgs& args) {
    const auto& biases = args.activation.biases;
    Launch result = launch(
        args.name(), {Shader::activate, 256, {activation_constant(args.activation.function), args.factors != nullptr}},
        Arguments(args.batch.counts, args.products.values, biases[0], biases[1], args.expert_blocks, args.output.values,
                  args.output.runs, args.factors, args.expert_block_count, args.output.width, args.products.stride,
                  int32_t{args.products.small_batch}),
        folded({args.batch.shape.rows}));
    result.bytes = args.bytes();
    return result;
}

Launch row_launch(const JoinHiddenArgs& join) {
    return launch_rows("join_hidden", RowJob::join_hidden, join.batch,
                       {join.batch.rows,
                        join.residual,
                        join.embedded,
                        join.carried,
                        join.slot_floats,
                        {join.embedded_norm, join.final_norm, join.hidden_norm},
                        join.output,
                        {},
                        join.output.width / 2},
                       {join.batch.shape.rows, 2});
}

Launch row_launch(const CarryArgs& args) {
    return launch_rows(
        "carry", RowJob::carry, args.batch,
        {.plain = args.residual, .carried = args.carried, .slot_floats = args.slot_floats, .width = args.width},
        {args.batch.shape.spans});
}

Launch row_launch(const ClearArgs& args) {
    return launch_rows("clear", RowJob::clear, args.batch, {.plain = args.plain, .width = args.width},
                       {args.batch.shape.rows});
}

Launch row_launch(const CopyColumnsArgs& args) {
    return launch_rows("copy_columns", RowJob::copy_columns, args.batch,
                       {.plain = args.to,
                        .carried = args.from,
                        .slot_floats = args.from_width,
                        .norms = {{nullptr, args.least}, {nullptr, args.most}},
                        .output = {.stride = args.to_width},
                        .width = args.count},
                       {args.batch.shape.rows});
}

Launch row_launch(const ConvertArgs& args) {
    return launch_rows("convert", args.packing ? RowJob::pack : RowJob::unpack, args.batch,
                       {.plain = args.plain,
                        .other = args.input.squares,
                        .norms = {{nullptr, args.input.epsilon}},
                        .input = args.input,
                        .output = args.output,
                        .width = std::max(args.input.width, args.output.width)},
                       {args.batch.shape.rows});
}

Launch row_launch(const GroupNormArgs& args) {
    return launch_rows(
        "group_norm", RowJob::group_norm, args.batch,
        {.plain = args.plain, .norms = {args.norm}, .input = args.output, .width = args.output.width / args.groups},
        {args.batch.shape.rows, args.groups});
}

Launch row_launch(const SoftCapArgs& args) {
    return launch_rows(
        "soft_cap", RowJob::soft_cap, args.batch,
        {.plain = args.logits, .norms = {{nullptr, args.cap}, {nullptr, args.slope}}, .width = args.vocabulary},
        args.grid());
}

}  // namespace

Launch row_kernel(const RowArgs& args) {
    return args.visit([&](const auto& typed) { return row_launch(typed); });
}

Launch head_norm(const Batch& batch, const float* residual, const RmsNorm& norm, float* hidden,
                 const InputRows& output) {
    return launch_rows("head_norm", RowJob::head_norm, batch,
                       {.table = batch.output_rows,
                        .plain = residual,
                        .other = hidden,
                        .norms = {norm},
                        .input = output,
                        .width = output.width},
                       {batch.shape.outputs});
}

Launch adjust_logits(const SampleArgs& sample) {
    return launch_sample("adjust_logits", sample, false);
}

Launch sample_tokens(const SampleArgs& sample) {
    return launch_sample("draw_tokens", sample, true);
}

}  // namespace quern::gpu
