#pragma once

#include "backends/gpu/kernels/common.h"

namespace quern::gpu {

constexpr bool is_float_type(TensorType type) {
    return type == TensorType::f32 || type == TensorType::f16 || type == TensorType::bf16;
}

template <TensorType value>
struct TypeTag {
    static constexpr TensorType type = value;
};

template <TensorType type, class Action>
QUERN_OUTLINED void call_with(const Action& action) {
    action(TypeTag<type>{});
}

/// Calls `action` with the TypeTag of `type`.
template <class Action>
QUERN_DEVICE void with_type(TensorType type, Action action) {
    // clang-format off
    switch (type) {
        case TensorType::f32: return call_with<TensorType::f32>(action);
        case TensorType::f16: return call_with<TensorType::f16>(action);
        case TensorType::bf16: return call_with<TensorType::bf16>(action);
        case TensorType::q4_0: return call_with<TensorType::q4_0>(action);
        case TensorType::q4_1: return call_with<TensorType::q4_1>(action);
        case TensorType::q5_0: return call_with<TensorType::q5_0>(action);
        case TensorType::q5_1: return call_with<TensorType::q5_1>(action);
        case TensorType::q8_0: return call_with<TensorType::q8_0>(action);
        case TensorType::q2_k: return call_with<TensorType::q2_k>(action);
        case TensorType::q3_k: return call_with<TensorType::q3_k>(action);
        case TensorType::q4_k: return call_with<TensorType::q4_k>(action);
        case TensorType::q5_k: return call_with<TensorType::q5_k>(action);
        case TensorType::q6_k: return call_with<TensorType::q6_k>(action);
    }
    // clang-format on
}

}  // namespace quern::gpu
