#include "backends/gpu/runtime.h"

#include <cstdio>
#include <set>

#include "backends/gpu/shared_kernels.h"
#include "backends/sycl/platform.h"
#include "base/error.h"
#include "base/host_memory.h"
#include "base/units.h"
#include "device/plugin_export.h"

namespace quern::gpu {
namespace {

namespace intel = sycl::ext::intel::info::device;
namespace oneapi = sycl::ext::oneapi::experimental;
using Graph = oneapi::command_graph<oneapi::graph_state::executable>;

/// An Intel GPU shows under both Level Zero and OpenCL. The first starts kernels sooner.
std::vector<sycl::device> usable_devices() {
    std::vector<sycl::device> devices = sycl::device::get_devices();
    const auto on_level_zero = [](const sycl::device& device) {
        return device.get_backend() == sycl::backend::ext_oneapi_level_zero;
    };
    const bool has_level_zero = std::any_of(devices.begin(), devices.end(), on_level_zero);
    std::erase_if(devices, [&](const sycl::device& device) {
        const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
        return std::count(sizes.begin(), sizes.end(), 16) + std::count(sizes.begin(), sizes.end(), 32) < 2 ||
               (device.is_gpu() && has_level_zero && !on_level_zero(device));
    });
    return devices;
}

bool has_dpas_of_16_lanes(sycl::device device) {
    using enum sycl::ext::oneapi::experimental::architecture;
    constexpr std::array known{intel_gpu_bmg_g21, intel_gpu_bmg_g31, intel_gpu_lnl_m, intel_gpu_ptl_h, intel_gpu_ptl_u};
    return device.is_gpu() &&
           std::any_of(known.begin(), known.end(), [&](auto chip) { return device.ext_oneapi_architecture_is(chip); });
}

bool shares_host_memory(const sycl::device& device) {
    // The aspect that replaces this is not in every compiler yet.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    return device.get_info<sycl::info::device::host_unified_memory>();
#pragma clang diagnostic pop
}

DeviceInfo describe(const sycl::device& device, int index) {
    DeviceInfo info{.kind = device.is_gpu() ? DeviceKind::gpu : DeviceKind::emulated,
                    .integrated = device.is_gpu() && shares_host_memory(device),
                    .pushes_to_host = true,
                    .total_bytes = device.get_info<sycl::info::device::global_mem_size>(),
                    .overhead_bytes = 512 * mebibyte,
                    // Larger buffers would need every kernel compiled for them. The plan spreads over several instead.
                    .largest_buffer_bytes =
                        std::min<uint64_t>(device.get_info<sycl::info::device::max_mem_alloc_size>(), 4095 * mebibyte),
                    .preferred_prompt_rows = device.is_gpu() ? 2048 : 256,
                    .tile_shapes = {2, 2, has_dpas_of_16_lanes(device) ? 1 : 2, 1}};
    info.free_bytes = info.total_bytes;
    if (device.has(sycl::aspect::ext_intel_free_memory)) info.free_bytes = device.get_info<intel::free_memory>();
    if (device.is_cpu() || info.integrated)
        info.free_bytes = std::min(info.free_bytes, host_memory_size().available_bytes);
    std::snprintf(info.name, sizeof info.name, "SYCL%d", index);
    device.get_info<sycl::info::device::name>().copy(info.description, sizeof info.description - 1);
    device.get_info<sycl::info::device::driver_version>().copy(info.driver, sizeof info.driver - 1);
#ifdef QUERN_SYCL_ROLLED
    if (device.is_gpu())
        std::snprintf(info.advice, sizeof info.advice,
                      "its kernels were built for tests on a CPU, and are slow here; build again with scripts/run");
#endif
    if (device.has(sycl::aspect::ext_intel_pci_address)) {
        device.get_info<intel::pci_address>().copy(info.bus_address, sizeof info.bus_address - 1);
    }
    return info;
}

class SyclCopyQueue final : public CopyQueue {
public:
    explicit SyclCopyQueue(sycl::queue queue) : queue_(std::move(queue)) {}

    void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction /*direction*/) override {
        queue_.memcpy(destination, source, bytes);
    }
    std::function<void()> mark() override {
        return [event = queue_.ext_oneapi_submit_barrier()]() mutable { event.wait_and_throw(); };
    }

private:
    sycl::queue queue_;
};

class SyclRuntime final : public Runtime {
public:
    SyclRuntime(int index, const DeviceOptions& options)
        : index_(index),
          queue_{sycl::queue(usable_devices().at(index), rethrow_first, sycl::property::queue::in_order())},
          fetching_(another_queue()) {
        const sycl::device device = queue_.queue.get_device();
        queue_.has_large_register_file = has_dpas_of_16_lanes(device);
        // A GPU counts its vector engines, of which a core has eight.
        const uint32_t cores = device.get_info<sycl::info::device::max_compute_units>() / (device.is_gpu() ? 8 : 1);
        traits_ = {static_cast<int32_t>(std::max(cores, 1U)),
                   static_cast<int32_t>(device.get_info<sycl::info::device::local_mem_size>()),
                   has_dpas_of_16_lanes(device) ? MatrixUnit::dpas : MatrixUnit::none, options};
    }

    DeviceInfo info() const override {
        DeviceInfo info = describe(queue_.queue.get_device(), index_);
        if (!graph_failure_.empty()) {
            std::snprintf(info.advice, sizeof info.advice,
                          "its kernels are started one by one, which slows decode; try a newer driver. %s",
                          graph_failure_.c_str());
        }
        return info;
    }

    DeviceTraits traits() const override { return traits_; }
    const KernelTable& kernels() const override { return shared_kernels(); }

    std::shared_ptr<std::byte> allocate(uint64_t bytes, Memory memory) override {
        const auto kind = memory == Memory::device ? sycl::usm::alloc::device : sycl::usm::alloc::host;
        auto* block = sycl::aligned_alloc<std::byte>(address_alignment, bytes, queue_.queue, kind);
        if (block == nullptr)
            throw Error("cannot allocate " + format_bytes(bytes) + " for SYCL" + std::to_string(index_));
        return {block, [context = queue_.queue.get_context()](std::byte* owned) { sycl::free(owned, context); }};
    }

    void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction /*direction*/) override {
        queue_.queue.memcpy(destination, source, bytes);
    }
    std::unique_ptr<CopyQueue> open_copy_queue() override { return std::make_unique<SyclCopyQueue>(another_queue()); }
    void fetch(size_t slot, const Fetch& request) override {
        sycl::event latest = queue_.queue.ext_oneapi_submit_barrier();
        for (const auto [offset, bytes] : request.pieces)
            latest = fetching_.memcpy(request.slot + offset, request.source + offset, bytes, latest);
        arrivals_[slot] = latest;
    }
    void await_fetch(size_t slot) override { queue_.queue.ext_oneapi_submit_barrier({arrivals_[slot]}); }
    /// Memory and events are shared within a context, and each driver has a separate one.
    std::optional<int32_t> linkable_index() const override {
        const bool shared = usable_devices().front().get_platform() == queue_.queue.get_device().get_platform();
        return shared ? std::optional(index_) : std::nullopt;
    }

    bool reach(int32_t other) override {
        sycl::device self = queue_.queue.get_device();
        const sycl::device peer = usable_devices().at(other);
        if (reached_.contains(other)) return true;
        if (!self.ext_oneapi_can_access_peer(peer)) return false;
        self.ext_oneapi_enable_peer_access(peer);
        reached_.insert(other);
        return true;
    }

    std::shared_ptr<void> signal() override {
        return std::make_shared<sycl::event>(queue_.queue.ext_oneapi_submit_barrier());
    }
    void await(void* signal) override { queue_.queue.ext_oneapi_submit_barrier({*static_cast<sycl::event*>(signal)}); }

    /// Otherwise one device could be compiling a kernel for longer than another's op::Push waits for it.
    void prepare(std::span<const Launch> launches) override {
        Queue compiling = queue_;
        compiling.only_compiles = true;
        for (const Launch& launch : launches) {
            if (compiled_.insert(launch.starter).second) launch.start(compiling);
        }
    }

    void start(const Launch& launch) override { launch.start(queue_); }

    /// SYCL's graphs are experimental, and nothing but speed depends on them.
    std::function<void()> capture(std::span<const Launch> launches) override {
        if (!queue_.queue.get_device().is_gpu() || !graph_failure_.empty()) return Runtime::capture(launches);
        try {
            return [this, graph = record_graph(launches), one_by_one = Runtime::capture(launches)] {
                if (!graph_failure_.empty()) return one_by_one();
                try {
                    queue_.queue.ext_oneapi_graph(graph);
                } catch (const sycl::exception& error) {
                    // Some of its kernels may have started, and to repeat those would corrupt the recurrent states.
                    graph_failure_ = error.what();
                    throw;
                }
            };
        } catch (const sycl::exception& error) {
            graph_failure_ = error.what();
            return Runtime::capture(launches);
        }
    }

    std::function<void()> mark() override {
        return [event = queue_.queue.ext_oneapi_submit_barrier()]() mutable { event.wait_and_throw(); };
    }

private:
    /// On a queue of its own, so that a failure cannot leave the one that computes recording.
    Graph record_graph(std::span<const Launch> launches) const {
        Queue recording = queue_;
        recording.queue =
            sycl::queue(queue_.queue.get_context(), queue_.queue.get_device(), sycl::property::queue::in_order());
        oneapi::command_graph graph(recording.queue);
        graph.begin_recording(recording.queue);
        for (const Launch& launch : launches) launch.start(recording);
        graph.end_recording();
        return graph.finalize();
    }

    /// The default for a failure on the device, a lost one included, is to end the process.
    static void rethrow_first(const sycl::exception_list& failures) {
        if (failures.size() > 0) std::rethrow_exception(*failures.begin());
    }

    sycl::queue another_queue() const {
        return sycl::queue(queue_.queue.get_context(), queue_.queue.get_device(), rethrow_first,
                           sycl::property::queue::in_order());
    }

    int index_;
    Queue queue_;
    sycl::queue fetching_;
    sycl::event arrivals_[most_fetch_slots];
    std::set<int32_t> reached_;
    std::set<Launch::Starter> compiled_;
    DeviceTraits traits_;
    std::string graph_failure_;
};

std::vector<DeviceInfo> list_sycl_devices() {
    std::vector<DeviceInfo> infos;
    for (const sycl::device& device : usable_devices())
        infos.push_back(describe(device, static_cast<int>(infos.size())));
    return infos;
}

std::unique_ptr<Device> open_sycl_device(int32_t index, const DeviceOptions& options) {
    if (options.products == Products::fp8) throw Error("the SYCL back end has no fp8 products");
    return make_device(std::make_unique<SyclRuntime>(index, options));
}

}  // namespace
}  // namespace quern::gpu

QUERN_EXPORT_BACKEND(quern::Backend{quern::gpu::list_sycl_devices, quern::gpu::open_sycl_device})
