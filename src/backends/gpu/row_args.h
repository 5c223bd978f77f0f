#pragma once

#include "backends/gpu/operand_resolver.h"

/// For each RowOperation: its kernel's arguments, and how they follow from the operation.
namespace quern::gpu {

/// op::Residual for y = addend + bias. The bias is optional. Without values, the addend gives only the width.
struct AddAndNormArgs {
    Batch batch;
    OutputRows addend;
    const float* bias = nullptr;
    ResidualArgs residual;
    /// The addend is the sum of so many, each with the rows of the batch's shape. Several are in bf16.
    int32_t parts = 1;
};

inline AddAndNormArgs args_of(const op::Norm& op, OperandResolver& operands) {
    const int32_t width = op.residual.normed.width;
    return {operands.batch,
            {operands.at<std::byte>(op.addend), width, width, true},
            nullptr,
            operands.residual(op.residual)};
}

/// op::Push.
struct PushArgs {
    const uint64_t* board = nullptr;
    uint64_t* targets[op::max_parts] = {};
    int32_t target_count = 0;
    int32_t own_part = 0;
    const float* own_values = nullptr;
    uint32_t* turns = nullptr;
    uint64_t* alarm = nullptr;
    int32_t most_polls = 0;
};

struct ReduceArgs {
    Batch batch;
    std::byte* parts[op::max_parts] = {};
    int32_t count = 0;
    /// Of every part, in values.
    int32_t stride = 0;
    bool in_f32 = true;
    float* spent = nullptr;
    ResidualArgs residual;
    PushArgs push;

    constexpr bool pushes() const { return push.target_count > 0; }
    constexpr const char* name() const { return pushes() ? "push_reduce_add_norm" : "reduce_add_norm"; }
};

inline ReduceArgs args_of(const op::Reduce& op, OperandResolver& operands) {
    const int32_t width = op.residual.normed.width;
    ReduceArgs args{.batch = operands.batch,
                    .count = op.count,
                    .stride = op.packed ? OutputRows::stride_of(width) : width,
                    .in_f32 = !op.packed || operands.small_batch,
                    .spent = operands.at<float>(op.spent),
                    .residual = operands.residual(op.residual),
                    .push = {.board = operands.at<uint64_t>(op.push.board),
                             .target_count = op.push.target_count,
                             .own_part = op.push.own_part,
                             .own_values = operands.at<float>(op.parts[op.push.own_part]),
                             .turns = operands.at<uint32_t>(op.push.turns),
                             .alarm = operands.at<uint64_t>(op.push.alarm),
                             .most_polls = op.push.most_polls}};
    for (int32_t i = 0; i < op::max_parts; ++i) {
        args.parts[i] = operands.at<std::byte>(op.parts[i]);
        args.push.targets[i] = operands.at<uint64_t>(op.push.targets[i]);
    }
    return args;
}

struct AddNormedPairArgs {
    Batch batch;
    float* parts[2] = {};
    RmsNorm norms[2];
    ResidualArgs residual;

    constexpr double bytes() const { return 26.0 * batch.shape.rows * residual.normed.width; }
};

inline AddNormedPairArgs args_of(const op::AddNormedPair& op, OperandResolver& operands) {
    return {operands.batch,
            {operands.at<float>(op.parts[0]), operands.at<float>(op.parts[1])},
            {operands.norm(op.norms[0]), operands.norm(op.norms[1])},
            operands.residual(op.residual)};
}

struct LayerNormArgs {
    Batch batch;
    float* residual = nullptr;
    const float* shift = nullptr;
    RmsNorm norm;
    const float* bias = nullptr;
    InputRows output;
};

inline LayerNormArgs args_of(const op::LayerNorm& op, OperandResolver& operands) {
    return {operands.batch,         operands.at<float>(op.residual), operands.at<float>(op.shift),
            operands.norm(op.norm), operands.at<float>(op.bias),     operands.produced(op.output)};
}

/// A row of `products` is the gate's and then the up matrix's, or the up matrix's alone.
struct ActivateArgs {
    Batch batch;
    OutputRows products;
    ActivationArgs activation;
    InputRows output;
    /// If the rows are sorted by expert, these tell whose biases a row takes.
    const ExpertBlock* expert_blocks = nullptr;
    int32_t expert_block_count = 0;
    const float* factors = nullptr;

    constexpr const char* name() const {
        return activation.function == op::Activation::swiglu ? "swiglu" : "activation";
    }
    constexpr double bytes() const { return 2.0 * batch.shape.rows * (products.width + output.width); }
};

inline ActivateArgs args_of(const op::Activate& op, OperandResolver& operands) {
    const float* bias = operands.at<float>(op.bias);
    const float* up_bias = bias != nullptr && is_gated(op.activation) ? bias + op.output.width : nullptr;
    return {.batch = operands.batch,
            .products = operands.output_rows(op.input),
            .activation = {op.activation, {bias, up_bias}},
            .output = operands.produced(op.output),
            .factors = operands.at<float>(op.factors)};
}

struct JoinHiddenArgs {
    Batch batch;
    const float* embedded = nullptr;
    const float* residual = nullptr;
    const float* carried = nullptr;
    int64_t slot_floats = 0;
    RmsNorm embedded_norm;
    RmsNorm final_norm;
    RmsNorm hidden_norm;
    InputRows output;
};

inline JoinHiddenArgs args_of(const op::JoinHidden& op, OperandResolver& operands) {
    return {operands.batch,
            operands.at<float>(op.embedded),
            operands.at<float>(op.residual),
            operands.at<float>(op.carried),
            static_cast<int64_t>(op.slot_stride / sizeof(float)),
            operands.norm(op.embedded_norm),
            operands.norm(op.final_norm),
            operands.norm(op.hidden_norm),
            operands.produced(op.output)};
}

struct CarryArgs {
    Batch batch;
    const float* residual = nullptr;
    int32_t width = 0;
    float* carried = nullptr;
    int64_t slot_floats = 0;
};

inline CarryArgs args_of(const op::Carry& op, OperandResolver& operands) {
    return {operands.batch, operands.at<float>(op.residual), op.width, operands.at<float>(op.carried),
            static_cast<int64_t>(op.slot_stride / sizeof(float))};
}

struct ClearArgs {
    Batch batch;
    float* plain = nullptr;
    int32_t width = 0;
};

inline ClearArgs args_of(const op::Clear& op, OperandResolver& operands) {
    return {operands.batch, operands.at<float>(op.plain), op.width};
}

/// The pointers are to the first row's first column.
struct CopyColumnsArgs {
    Batch batch;
    const float* from = nullptr;
    float* to = nullptr;
    int32_t from_width = 0;
    int32_t to_width = 0;
    int32_t count = 0;
    float least = 0;
    float most = 0;
};

inline CopyColumnsArgs args_of(const op::CopyColumns& op, OperandResolver& operands) {
    const auto first_of = [&](const op::Columns& columns) {
        return operands.at<float>(columns.plain + sizeof(float) * columns.first);
    };
    return {operands.batch,  first_of(op.from), first_of(op.to), op.from.row_width,
            op.to.row_width, op.count,          op.least,        op.most};
}

/// Copies in either direction between plain rows and whichever of the two operands is present.
struct ConvertArgs {
    Batch batch;
    float* plain = nullptr;
    InputRows input;
    OutputRows output;
    bool packing = false;
};

inline ConvertArgs args_of(const op::Pack& op, OperandResolver& operands) {
    const bool input = op.role == ActivationRole::input;
    return {operands.batch, operands.at<float>(op.plain), input ? operands.produced(op.packed) : InputRows{},
            input ? OutputRows{} : operands.output_rows(op.packed), true};
}

inline ConvertArgs args_of(const op::Unpack& op, OperandResolver& operands) {
    const bool input = op.role == ActivationRole::input;
    return {operands.batch, operands.at<float>(op.plain), input ? operands.consumed(op.packed) : InputRows{},
            input ? OutputRows{} : operands.output_rows(op.packed), false};
}

struct GroupNormArgs {
    Batch batch;
    const float* plain = nullptr;
    int32_t groups = 0;
    RmsNorm norm;
    InputRows output;
};

inline GroupNormArgs args_of(const op::GroupNorm& op, OperandResolver& operands) {
    return {operands.batch, operands.at<float>(op.plain), op.groups, operands.norm(op.norm),
            operands.produced(op.output)};
}

struct SoftCapArgs {
    /// The logits of one output that a block takes.
    static constexpr int32_t block_logits = 2048;

    Batch batch;
    float* logits = nullptr;
    int32_t vocabulary = 0;
    float cap = 0;
    /// cap tanh(scale x / cap) = cap (2 sigmoid(slope x) - 1).
    float slope = 0;

    constexpr Grid grid() const { return {batch.shape.outputs, ceil_div(vocabulary, block_logits)}; }
};

inline SoftCapArgs args_of(const op::SoftCap& op, OperandResolver& operands) {
    return {operands.batch, operands.at<float>(op.logits), op.vocabulary, op.cap, 2 * op.scale / op.cap};
}

/// kernels/rows.cpp and vulkan/rows.cpp do not compile until they can launch each of these.
struct RowArgs : OneOf<AddAndNormArgs, ReduceArgs, LayerNormArgs, ActivateArgs, JoinHiddenArgs, CarryArgs, ClearArgs,
                       CopyColumnsArgs, AddNormedPairArgs, ConvertArgs, GroupNormArgs, SoftCapArgs> {
    using OneOf::OneOf;
};

}  // namespace quern::gpu
