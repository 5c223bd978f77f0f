// The kernels whose hot loops scripts/check-drivers measures. A plug-in's kernel has a branch for every type, and a
// listing does not say which one runs. Here the type is a constant, so the compiler keeps only its branch.

#include "backends/gpu/kernels/attend_integers.h"
#include "backends/gpu/kernels/attend_wide.h"
#include "backends/gpu/kernels/gemm_kernel.h"
#include "backends/gpu/kernels/unit_matvec.h"

// A turn can only be counted if no loop within it has products, so attention's steps through a tile are unrolled. With
// scores in integers they are anyway. In f16 this leaves out the steps' branches.
#undef QUERN_ROLLED
#undef QUERN_UNROLL_BY
#define QUERN_ROLLED QUERN_UNROLL
#define QUERN_UNROLL_BY(count) QUERN_UNROLL
#include "backends/gpu/kernels/attend.h"

namespace quern::gpu {

struct Unit : QUERN_MEASURED_UNIT {
    using QUERN_MEASURED_UNIT::unhoisted_by;
    /// On DPAS this would hide the constant again.
    QUERN_DEVICE static TensorType unhoisted_by(TensorType type, int /*counter*/) { return type; }
};

/// As in the 27B, there is no soft cap.
template <class Kernel, TensorType type>
struct OnCache : Kernel {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        Kernel kernel = *this;
        kernel.attention.cache.key_type = kernel.attention.cache.value_type = type;
        kernel.attention.soft_cap = 0;
        kernel(shared);
    }
};

template <class Kernel, TensorType type>
struct OnWeights : Kernel {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        Kernel kernel = *this;
        QUERN_UNROLL
        for (GemmMatrix& matrix : kernel.gemm.matrices) matrix.weights.type = type;
        kernel(shared);
    }
};

/// Its loop is that of one type already.
struct Matvec8Q4_0 : kernels::UnitMatvec<Unit, 8> {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        const kernels::MatvecBlock block{product.matrices[0], 0, block_x(), *product.row_count, 32 * block_y()};
        multiply<TensorType::q4_0>(block, 0, view<Shared>(shared).warps);
    }
};

using Wide = std::conditional_t<kernels::has_wide_attention<Unit>(256), kernels::AttendWide<Unit, 256>,
                                kernels::Attend<Unit, 256, 128>>;

struct WideAttentionQ8_0 : OnCache<Wide, TensorType::q8_0> {};
template <int queries, bool in_integers>
struct AttentionQ8_0 : OnCache<kernels::Attend<Unit, 256, queries, in_integers>, TensorType::q8_0> {};
template <int queries, bool in_integers>
struct AttentionQ4_0 : OnCache<kernels::Attend<Unit, 256, queries, in_integers>, TensorType::q4_0> {};
struct Gemm128Q4_0 : OnWeights<kernels::GemmKernel<Unit, 128>, TensorType::q4_0> {};
struct Gemm256Q4_0 : OnWeights<kernels::GemmKernel<Unit, 256>, TensorType::q4_0> {};
struct Gemm256Q4_K : OnWeights<kernels::GemmKernel<Unit, 256>, TensorType::q4_k> {};

/// Never called. It makes the compiler emit the kernels.
std::vector<Launch> launches_of(const WideAttentionQ8_0& attention, const Gemm128Q4_0& gemm, const Gemm256Q4_0& tall,
                                const Gemm256Q4_K& tall_k, const Matvec8Q4_0& matvec) {
    const auto launched = [](const auto& kernel) { return launch("", kernel, {}, 0); };
    return {launched(attention), launched(gemm), launched(tall), launched(tall_k), launched(matvec)};
}

template <int queries>
std::vector<Launch> attention_launches() {
    return {launch("", AttentionQ8_0<queries, false>{}, {}, 0), launch("", AttentionQ8_0<queries, true>{}, {}, 0),
            launch("", AttentionQ4_0<queries, false>{}, {}, 0), launch("", AttentionQ4_0<queries, true>{}, {}, 0)};
}
template std::vector<Launch> attention_launches<16>();
template std::vector<Launch> attention_launches<32>();
template std::vector<Launch> attention_launches<64>();

}  // namespace quern::gpu
