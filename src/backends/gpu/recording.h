#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backends/gpu/kernels.h"

namespace quern::gpu {

/// The kernels of a segment so far, and the workspace that they use. Each operation starts again at its beginning.
class Recording {
public:
    explicit Recording(std::byte* workspace) : workspace_(reinterpret_cast<uintptr_t>(workspace)) {}

    void add(Launch launch) { launches.push_back(std::move(launch)); }
    void start_operation() { used_ = 0; }

    template <class T>
    T* take(uint64_t count) {
        const uintptr_t place = workspace_ + used_;
        used_ += round_up(count * sizeof(T), address_alignment);
        most_used = std::max(most_used, used_);
        return reinterpret_cast<T*>(place);  // NOLINT(performance-no-int-to-ptr): null-based while only measuring
    }

    std::vector<Launch> launches;
    uint64_t most_used = 0;

private:
    uintptr_t workspace_;
    uint64_t used_ = 0;
};

/// Wide rows times several matrices: side by side into `output`, or as gate and up into `next`.
struct WideProduct {
    Batch batch;
    InputRows input;
    std::vector<PackedMatrix> matrices;
    OutputRows output;
    InputRows next;

    bool is_swiglu() const { return next.width > 0; }
    int32_t channels() const {
        int32_t sum = 0;
        for (const PackedMatrix& matrix : matrices) sum += matrix.rows;
        return sum;
    }
};

/// Expands the matrices into the workspace and multiplies with the kernel that `multiply` gives.
void record_expanded_product(Recording& recording, const WideProduct& product, const WeightKernels& weights,
                             const std::function<Launch(const Gemm&)>& multiply);

/// Where a product's sums go: its output, or else the workspace. Call finish_product once they are there.
OutputRows product_sums(Recording& recording, const WideProduct& product);
void finish_product(Recording& recording, const WideProduct& product, const OutputRows& sums);

}  // namespace quern::gpu
