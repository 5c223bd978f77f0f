#include "backends/vulkan/shaders.h"

#include <initializer_list>

namespace quern::gpu {
namespace {

using Code = std::initializer_list<uint32_t>;

// In the order of Shader. The chunked forms of DeltaNet and Mamba-2 run on cooperative matrices only.
const Code plain[]{
    {
#include "embed.inc"
    },
    {
#include "rows.inc"
    },
    {
#include "attention_heads.inc"
    },
    {
#include "copy_kv.inc"
    },
    {
#include "delta_recurrence.inc"
    },
    {
#include "delta_ends.inc"
    },
    {
#include "sample.inc"
    },
    {
#include "convolve_input.inc"
    },
    {
#include "convolve_add.inc"
    },
    {
#include "best_logits.inc"
    },
    {
#include "walk_path.inc"
    },
    {
#include "spread_logits.inc"
    },
    {
#include "experts.inc"
    },
    {
#include "expert_lookup.inc"
    },
    {
#include "expert_copy.inc"
    },
    {
#include "reduce.inc"
    },
    {
#include "push_reduce.inc"
    },
    {
#include "add_norm.inc"
    },
    {
#include "activate.inc"
    },
    {
#include "add_normed_pair.inc"
    },
    {
#include "route.inc"
    },
    {
#include "scale_rows.inc"
    },
    {
#include "add_splits.inc"
    },
    {
#include "mamba2_recurrence.inc"
    },
    {
#include "mamba2_convolve.inc"
    },
    {
#include "int8_operands.inc"
    },
    {
#include "streams.inc"
    },
    {
#include "select_blocks.inc"
    },
    {
#include "gemm.inc"
    },
    {
#include "int8_gemm.inc"
    },
    {
#include "attend.inc"
    },
    {
#include "matvec.inc"
    },
};

// From Shader::gemm on.
const Code with_matrices[8] {
#if QUERN_COOPERATIVE
    {
#include "gemm_cooperative.inc"
    },
        {
#include "int8_gemm_cooperative.inc"
        },
        {
#include "attend_cooperative.inc"
        },
        {
#include "matvec_cooperative.inc"
        },
        {
#include "delta_solve_cooperative.inc"
        },
        {
#include "delta_scan_cooperative.inc"
        },
        {
#include "mamba2_scan_cooperative.inc"
        },
        {
#include "mamba2_outputs_cooperative.inc"
        },
#endif
};

}  // namespace

std::span<const uint32_t> code_of(Shader shader, bool cooperative) {
    const auto index = static_cast<int>(shader);
    return cooperative ? with_matrices[index - static_cast<int>(Shader::gemm)] : plain[index];
}

}  // namespace quern::gpu
