#pragma once

#include <cstdint>
#include <span>

namespace quern::gpu {

enum class Shader : uint8_t {
    embed,
    rows,
    attention_heads,
    copy_kv,
    delta_recurrence,
    delta_ends,
    sample,
    convolve_input,
    convolve_add,
    best_logits,
    walk_path,
    spread_logits,
    experts,
    expert_lookup,
    expert_copy,
    reduce,
    push_reduce,
    add_norm,
    activate,
    add_normed_pair,
    route,
    scale_rows,
    add_splits,
    mamba2_recurrence,
    mamba2_convolve,
    int8_operands,
    streams,
    select_blocks,
    // These multiply tiles.
    gemm,
    int8_gemm,
    attend,
    matvec,
    delta_solve,
    delta_scan,
    mamba2_scan,
    mamba2_outputs,
};

std::span<const uint32_t> code_of(Shader shader, bool cooperative);

}  // namespace quern::gpu
