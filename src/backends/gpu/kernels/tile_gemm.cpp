#include "backends/gpu/kernels/gemm_kernel.h"

namespace quern::gpu {
namespace {

template <class Unit, int rows, class Kernel = kernels::GemmKernel<Unit, rows>>
Launch launch_gemm(const PackedGemm& product) {
    return launch(product.name(), Kernel{product}, product.grid(rows), Kernel::most_threads, Kernel::shared_bytes);
}

}  // namespace

Launch tile_gemm(const PackedGemm& product, const DeviceTraits& traits) {
    return with_unit(traits, KernelFamily::gemm, [&]<class Unit>(UnitTag<Unit>) {
        if constexpr (Unit::kind != MatrixUnit::none) {
            // Most of an expert's small block is empty, and this form does not read those rows.
            if (product.block_rows <= 32 && product.grouped())
                return launch_gemm<Unit, 32, kernels::TileGemm<Unit, 32>>(product);
            if constexpr (Unit::kind == MatrixUnit::mma) {
                if (product.most_rows <= 16)
                    return launch_gemm<Unit, 32, kernels::InterleavedGemm<Unit, 32, 1>>(product);
            }
            if (product.block_rows <= 32) return launch_gemm<Unit, 32>(product);
            if (product.block_rows == 64) return launch_gemm<Unit, 64>(product);
            if constexpr (Unit::kind != MatrixUnit::mma) {
                if (product.block_rows == 256) return launch_gemm<Unit, 256>(product);
            }
            return launch_gemm<Unit, 128>(product);
        } else {
            return launch_gemm<Unit, 64>(product);
        }
    });
}

}  // namespace quern::gpu
