#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "backends/gpu/kernel_table.h"

namespace quern::gpu {

inline constexpr size_t most_fetch_slots = 8;

/// Weights that stay on the host pass through slots at the start of the workspace, so that the next few are on their
/// way while one is used. A very large batch has more, since its other operations would leave the bus idle for longer.
constexpr size_t fetch_slots_for(int32_t rows) {
    return rows >= 4096 ? most_fetch_slots : most_fetch_slots / 2;
}

struct Fetch {
    struct Piece {
        uint64_t offset = 0;
        uint64_t bytes = 0;
    };

    size_t reader = 0;  ///< the one launch that reads them
    std::byte* slot = nullptr;
    const std::byte* source = nullptr;
    uint64_t bytes = 0;
    /// What is to be copied: all of it, but for the experts that a cache has or that no row chose.
    std::vector<Piece> pieces{{0, bytes}};
    /// If the weights are those of experts, some of which may be left out.
    struct Experts {
        int32_t first = 0;
        int32_t count = 0;
        int32_t in_layer = 0;
        // Each is optional, on the device, and has an entry for every expert of the layer.
        const int32_t* cache_slots = nullptr;
        const int32_t* chosen = nullptr;  ///< as in op::Experts
    } experts;
};

/// How many rows of a matrix on the host to fetch at once: a multiple of `multiple`.
int32_t rows_in_a_fetch(const PackedMatrix& matrix, int32_t multiple);

/// As `values + count`, which is undefined for the null pointers of a recording that only measures.
inline uint16_t* advanced(uint16_t* values, int64_t count) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<uint16_t*>(reinterpret_cast<uintptr_t>(values) + 2 * count);
}

/// The kernels of a segment so far, and the workspace that they use. Each operation starts again at its beginning.
class Recording {
public:
    Recording(const KernelTable& table, std::byte* workspace, size_t slot_count, uint64_t slot_bytes)
        : kernels(table), workspace_(reinterpret_cast<uintptr_t>(workspace)), slots_(slot_count) {
        for (std::byte*& slot : slots_) slot = take<std::byte>(slot_bytes);
        start_ = used_;
    }

    void add(const Launch& launch) { launches.push_back(launch); }
    void add(const std::vector<Launch>& several) { launches.insert(launches.end(), several.begin(), several.end()); }
    /// Queues a copy of weights from the host, and returns where the next launch will find them.
    std::byte* fetch(const std::byte* source, uint64_t bytes) {
        return fetches.emplace_back(Fetch{launches.size(), slots_[fetches.size() % slots_.size()], source, bytes}).slot;
    }
    void start_operation() { used_ = start_; }
    /// The workspace that `record` takes is free again afterwards.
    void borrowing(const std::function<void()>& record) {
        const uint64_t before = used_;
        record();
        used_ = before;
    }
    /// Makes the workspace large enough for what `record` would take from here, and records nothing.
    void measure(const std::function<void(Recording&)>& record) {
        Recording trial(kernels, nullptr, 1, 0);
        trial.used_ = used_;
        record(trial);
        most_used = std::max(most_used, trial.most_used);
    }

    template <class T>
    T* take(uint64_t count) {
        const uintptr_t place = workspace_ + used_;
        used_ += round_up(count * sizeof(T), address_alignment);
        most_used = std::max(most_used, used_);
        return reinterpret_cast<T*>(place);  // NOLINT(performance-no-int-to-ptr): null-based while only measuring
    }

    const KernelTable& kernels;
    std::vector<Launch> launches;
    std::vector<Fetch> fetches;
    uint64_t most_used = 0;
    /// As in SegmentSpec.
    bool allows_lossy_products = true;
    /// Of the last product, if it took up GemmProduct::may_leave_parts.
    std::optional<GemmRange> left_parts;

private:
    uintptr_t workspace_;
    std::vector<std::byte*> slots_;
    uint64_t start_ = 0;
    uint64_t used_ = 0;
};

/// A GEMM of a batch with several matrices: side by side into `output`, or through the activation into `next`.
struct GemmProduct {
    Batch batch;
    InputRows input;
    std::vector<PackedMatrix> matrices;
    OutputRows output;
    InputRows next;

    /// Of all the experts. The matrices are then the first one's.
    Groups groups;
    /// Whether its results choose experts, which a small error would change.
    bool routes = false;
    ActivationArgs activation;
    /// For experts that the device does not have all at once: brings `count` from `first` of one of the matrices, and
    /// returns where the next launch will find them.
    std::function<const std::byte*(size_t matrix, int32_t first, int32_t count)> fetch_experts;
    const int32_t* chosen_experts = nullptr;  ///< as in op::Experts
    /// The next launch can add the parts of a split product itself, in place of reading `output`.
    bool may_leave_parts = false;
    bool sensitive = false;  ///< as in op::Project

    bool activates() const { return next.width > 0; }
    int32_t channels() const {
        int32_t sum = 0;
        for (const PackedMatrix& matrix : matrices) sum += matrix.rows;
        return sum;
    }
};

/// Expands the matrices into the workspace, for the vendor's library that `multiply` calls. It takes no groups.
void record_expanded_gemm(Recording& recording, const GemmProduct& product, const WeightKernels& weights,
                          const std::function<Launch(const Gemm&)>& multiply);

/// Where a product's sums go: its output, or else the workspace. Call finish_product once they are there.
OutputRows product_sums(Recording& recording, const GemmProduct& product);
void finish_product(Recording& recording, const GemmProduct& product, const OutputRows& sums);

}  // namespace quern::gpu
