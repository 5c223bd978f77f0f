#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/gpu/copy_queue.h"
#include "backends/gpu/recording.h"
#include "base/units.h"
#include "device/device.h"

namespace quern::gpu {

/// What CUDA or HIP takes beside our allocations: its context, the kernels' code, and the graphs. Measured on an H100.
constexpr uint64_t stream_driver_bytes = 672 * mebibyte;
constexpr uint64_t stream_context_bytes = 512 * mebibyte;

/// One way to make a GEMM.
struct GemmForm {
    int32_t least_rows = 0;
    std::function<void(Recording&)> record;
};

/// What differs between the platforms on the host: one in-order queue, its memory, and any kernels that the
/// platform has on top of the shared ones. Every failure is an Error.
class Runtime : public CopyQueue {
public:
    enum class Memory : uint8_t { device, pinned_host };

    virtual DeviceInfo info() const = 0;
    virtual DeviceTraits traits() const = 0;
    /// The table outlives the runtime.
    virtual const KernelTable& kernels() const = 0;

    /// Aligned to address_alignment.
    virtual std::shared_ptr<std::byte> allocate(uint64_t bytes, Memory memory) = 0;
    /// One more queue, which another thread may use while this one runs. It must not outlive the runtime.
    virtual std::unique_ptr<CopyQueue> open_copy_queue() = 0;
    /// A copy to the device that follows all that is queued, but may run beside what comes next, until `await_fetch`.
    virtual void fetch(size_t /*slot*/, const Fetch& request) {
        for (const auto [offset, bytes] : request.pieces)
            copy(request.slot + offset, request.source + offset, bytes, Direction::to_device);
    }
    virtual void await_fetch(size_t /*slot*/) {}
    /// The address at which kernels read pinned memory.
    virtual const std::byte* kernel_address(const std::byte* pinned) const { return pinned; }
    /// Lets a platform compile these kernels together before they are first started.
    virtual void prepare(std::span<const Launch> /*launches*/) {}
    virtual void start(const Launch& launch) = 0;
    /// Returns a function that starts them all as cheaply as the platform can, as by a CUDA graph.
    virtual std::function<void()> capture(std::span<const Launch> launches);
    /// Runs them, and returns the seconds that each took. By default they are timed by the host's clock.
    virtual std::vector<double> time(std::span<const Launch> launches);

    // As in Device.

    /// Its index in the back end, if its pointers and events mean anything to the back end's other devices.
    virtual std::optional<int32_t> linkable_index() const { return std::nullopt; }
    /// Turns on access to that device's memory, if it can.
    virtual bool reach(int32_t /*other*/) { return false; }
    /// Makes ordinary host memory reachable by kernels, and returns their address for it, or null if it cannot.
    virtual std::shared_ptr<std::byte> pin(std::span<std::byte> /*memory*/) { return nullptr; }
    virtual std::shared_ptr<void> signal() { return nullptr; }
    virtual void await(void* /*signal*/) {}
    virtual NcclId make_nccl_id() { return {}; }
    virtual void join(const NcclId& /*id*/, int32_t /*rank*/, int32_t /*count*/) {}
    virtual void exchange(std::span<const PeerMessage> /*messages*/, std::span<std::byte* const> /*places*/) {}

    /// The kernels for the weights that are in the device's memory.
    virtual WeightKernels weights() const { return kernels().host_tiles; }
    /// Whether a batch takes the GEMV and the decode kernels, rather than the GEMM and the prefill kernels.
    bool is_small_batch(const BatchShape& shape) const;
    /// Where there is a matrix unit, the GEMM takes longer prompts.
    int32_t most_gemv_prompt_rows() const;
    /// The forms in which the platform can make it, but for int8. One takes any number of rows.
    virtual std::vector<GemmForm> gemm_forms(const GemmProduct& product, bool allows_lossy);
    /// In the last of those forms, and then int8, for which it has the rows.
    void record_gemm(Recording& recording, const GemmProduct& product);
    /// The most rows of one expert that a block of a grouped GEMM takes, when `experts` share `pairs` rows.
    virtual int32_t expert_block_rows(int32_t pairs, int32_t experts, bool on_device) const;
    virtual Launch int8_gemm(const Int8Gemm& product) const { return kernels().int8_gemm(product, traits()); }
    /// The queries in a block of prefill attention.
    virtual int32_t prefill_queries(const KvCache& /*cache*/) const { return prefill_attention_queries; }
    virtual std::vector<Launch> attend(const AttentionArgs& attention) const {
        return kernels().attend(attention, traits());
    }
};

std::unique_ptr<Device> make_device(std::unique_ptr<Runtime> runtime);

}  // namespace quern::gpu
