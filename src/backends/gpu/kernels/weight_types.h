#pragma once

#include "backends/gpu/kernels/common.h"

namespace quern::gpu {

template <TensorType value>
struct TypeTag {
    static constexpr TensorType type = value;
};

template <TensorType type, class Action>
QUERN_OUTLINED void call_with(const Action& action) {
    action(TypeTag<type>{});
}

/// All table types share two versions of a kernel, whose decoders tell them apart at run time. These stand for them.
inline constexpr TensorType any_crumbs = TensorType::tq2_0;
inline constexpr TensorType any_nibbles = TensorType::iq4_nl;

/// Calls `action` with the TypeTag of `type`, or of the one that stands for it.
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
        case TensorType::tq1_0: case TensorType::tq2_0: case TensorType::q2_0: case TensorType::pq2_0:
            return call_with<any_crumbs>(action);
        default: return call_with<any_nibbles>(action);
    }
    // clang-format on
}

/// Calls `action` with the TypeTag of `type`, which is one of those that `family` stands for.
template <TensorType family, class Action>
QUERN_DEVICE void with_table_type(TensorType type, Action action) {
    using enum TensorType;
    // clang-format off
    if constexpr (family == any_crumbs) {
        if (type == pq2_0) return call_with<pq2_0>(action);
        return type == q2_0 ? call_with<q2_0>(action) : call_with<tq2_0>(action);
    } else {
        if (type == iq4_xs) return call_with<iq4_xs>(action);
        if (type == mxfp4) return call_with<mxfp4>(action);
        if (type == nvfp4) return call_with<nvfp4>(action);
        switch (type) {
            case iq4_nl: return call_with<iq4_nl>(action);
            case iq3_s: return call_with<iq3_s>(action);
            case iq3_xxs: return call_with<iq3_xxs>(action);
            case iq2_s: return call_with<iq2_s>(action);
            case iq2_xs: return call_with<iq2_xs>(action);
            case iq2_xxs: return call_with<iq2_xxs>(action);
            case iq1_m: return call_with<iq1_m>(action);
            case iq1_s: return call_with<iq1_s>(action);
            default: return call_with<q1_0>(action);
        }
    }
    // clang-format on
}

}  // namespace quern::gpu
