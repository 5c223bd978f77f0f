#include "backends/gpu/runtime.h"

#include <mutex>
#include <utility>

#include "backends/vulkan/memory.h"
#include "backends/vulkan/queue.h"
#include "backends/vulkan/timeline.h"
#include "base/fail.h"
#include "device/plugin_export.h"

namespace quern::gpu {
namespace {

/// A bound for the kernels that do not count their work.
constexpr int32_t most_commands_in_submission = 192;

void order(VkCommandBuffer commands, VkPipelineStageFlags stages, VkAccessFlags accesses) {
    constexpr VkPipelineStageFlags before = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr,
                                  VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT, accesses};
    vkCmdPipelineBarrier(commands, before, stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

/// Between two kernels, the narrower barrier spares the driver some flushes.
void order_kernels(VkCommandBuffer commands, bool after_kernel) {
    constexpr VkPipelineStageFlags compute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_SHADER_WRITE_BIT,
                                  VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    if (!after_kernel) return order(commands, compute, barrier.dstAccessMask);
    vkCmdPipelineBarrier(commands, compute, compute, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

/// On an H100 the f16 copy pays from about 500 queries. Other cards have less bandwidth for their arithmetic.
constexpr int32_t least_kv_copy_queries = 1024;

class VulkanRuntime final : public Runtime {
public:
    VulkanRuntime(const Adapter& adapter, const DeviceOptions& options)
        : adapter_(adapter),
          traits_{.multiprocessors = adapter.multiprocessors,
                  .shared_bytes = adapter.shared_bytes(),
                  .unit = adapter.tile ? MatrixUnit::cooperative : MatrixUnit::none,
                  .options = options,
                  .attention_blocks = most_attention_blocks,
                  .lanes = adapter.lanes,
                  .adapter = &adapter_,
                  .least_kv_copy_queries = least_kv_copy_queries},
          device_(adapter.create_device(), [](VkDevice created) { vkDestroyDevice(created, nullptr); }),
          pipelines_(adapter_, device()),
          on_device_(adapter_, device(), false),
          on_host_(adapter_, device(), true),
          computing_(device(), adapter.computing, submitting_),
          fetching_(device(), adapter.fetching, submitting_) {}

    ~VulkanRuntime() override { vkDeviceWaitIdle(device()); }

    DeviceInfo info() const override { return adapter_.info(); }
    DeviceTraits traits() const override { return traits_; }
    const KernelTable& kernels() const override { return vulkan_kernels(); }

    std::shared_ptr<std::byte> allocate(uint64_t bytes, Memory memory) override {
        return (memory == Memory::device ? on_device_ : on_host_).allocate(bytes);
    }

    std::shared_ptr<std::byte> pin(std::span<std::byte> memory) override {
        return adapter_.fixed_info.pushes_to_host ? on_device_.import(memory) : nullptr;
    }

    void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction direction) override {
        order(open(), VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
        record_copy(current_.commands, destination, source, bytes, direction);
        if (direction == Direction::to_host)
            order(current_.commands, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
        after_kernel_ = false;
        count_command();
    }

    std::unique_ptr<CopyQueue> open_copy_queue() override { return std::make_unique<CopyTimeline>(*this); }

    void fetch(size_t slot, const Fetch& request) override {
        submit({});
        VkCommandBuffer commands = fetching_.begin_once();
        for (const auto [offset, bytes] : request.pieces)
            record_copy(commands, request.slot + offset, request.source + offset, bytes, Direction::to_device);
        fetching_.follow(computing_, computing_.submissions());
        fetching_.submit(commands);
        arrivals_[slot] = fetching_.submissions();
    }

    void await_fetch(size_t slot) override {
        // A wait holds up a whole submission, and what has been recorded so far can run beside the copy.
        submit({});
        computing_.follow(fetching_, arrivals_[slot]);
    }

    const std::byte* kernel_address(const std::byte* pinned) const override {
        const Buffers::Place place = on_host_.find(pinned);
        const VkBufferDeviceAddressInfo whose{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, place.buffer};
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return reinterpret_cast<const std::byte*>(vkGetBufferDeviceAddress(device(), &whose) + place.offset);
    }

    void prepare(std::span<const Launch> launches) override {
        std::set<Variant> wanted;
        for (const Launch& launch : launches) wanted.insert(variant_of(launch));
        pipelines_.prepare(wanted);
    }

    void start(const Launch& launch) override {
        open();
        if (!launch.independent) order_kernels(current_.commands, after_kernel_);
        launch.start(current_);
        after_kernel_ = true;
        count_command();
    }

    std::function<void()> mark() override {
        submit({});
        return [this, submission = computing_.submissions()] { computing_.wait(submission); };
    }

    std::function<void()> capture(std::span<const Launch> launches) override {
        const std::shared_ptr<std::vector<VkCommandBuffer>> parts(new std::vector<VkCommandBuffer>,
                                                                  [this](auto* recorded) {
                                                                      for (VkCommandBuffer part : *recorded)
                                                                          computing_.free(part);
                                                                      delete recorded;
                                                                  });
        for (size_t i = 0; i < launches.size();) {
            Queue recording{pipelines_, parts->emplace_back(computing_.begin_replayable())};
            const size_t end = std::min(launches.size(), i + most_commands_in_submission);
            // Even a small batch can take long, if it fetches experts over a slow bus.
            for (; i < end && recording.work < most_work_in_submission(traits_.multiprocessors); ++i) {
                if (!launches[i].independent) order_kernels(recording.commands, i > 0);
                launches[i].start(recording);
            }
            check(vkEndCommandBuffer(recording.commands), "recording commands");
        }
        return [this, parts] {
            for (VkCommandBuffer part : *parts) submit(part);
            after_kernel_ = true;
        };
    }

    std::vector<double> time(std::span<const Launch> launches) override {
        if (adapter_.properties.limits.timestampComputeAndGraphics == VK_FALSE) return Runtime::time(launches);
        const auto count = static_cast<uint32_t>(launches.size() + 1);
        const VkQueryPoolCreateInfo info{VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0, VK_QUERY_TYPE_TIMESTAMP,
                                         count};
        VkQueryPool stamps = VK_NULL_HANDLE;
        check(vkCreateQueryPool(device(), &info, nullptr, &stamps), "timing");
        const std::shared_ptr<void> owner(nullptr, [&](void*) { vkDestroyQueryPool(device(), stamps, nullptr); });
        vkCmdResetQueryPool(open(), stamps, 0, count);
        for (uint32_t i = 0; i < count; ++i) {
            if (i > 0) start(launches[i - 1]);
            vkCmdWriteTimestamp(open(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamps, i);
        }
        mark()();
        std::vector<uint64_t> ticks(count);
        check(vkGetQueryPoolResults(device(), stamps, 0, count, 8 * ticks.size(), ticks.data(), 8,
                                    VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
              "timing");
        std::vector<double> seconds;
        // Only the low 32 bits are sure to count.
        for (uint32_t i = 1; i < count; ++i) {
            seconds.push_back(static_cast<uint32_t>(ticks[i] - ticks[i - 1]) * 1e-9 *
                              adapter_.properties.limits.timestampPeriod);
        }
        return seconds;
    }

private:
    /// It needs no barrier towards the kernels: the host waits for one side before it submits the other, and a
    /// submission sees all that has finished.
    class CopyTimeline final : public CopyQueue {
    public:
        explicit CopyTimeline(VulkanRuntime& runtime)
            : runtime_(runtime), timeline_(runtime.device(), runtime.adapter_.fetching, runtime.submitting_) {}

        void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction direction) override {
            if (commands_ == VK_NULL_HANDLE) commands_ = timeline_.begin_once();
            runtime_.record_copy(commands_, destination, source, bytes, direction);
        }

        std::function<void()> mark() override {
            const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_TRANSFER_WRITE_BIT,
                                          VK_ACCESS_HOST_READ_BIT};
            if (commands_ != VK_NULL_HANDLE) {
                vkCmdPipelineBarrier(commands_, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                                     &barrier, 0, nullptr, 0, nullptr);
            }
            timeline_.submit(std::exchange(commands_, {}));
            return [this, submission = timeline_.submissions()] { timeline_.wait(submission); };
        }

    private:
        const VulkanRuntime& runtime_;
        Timeline timeline_;
        VkCommandBuffer commands_ = VK_NULL_HANDLE;
    };

    VkDevice device() const { return device_.get(); }

    void record_copy(VkCommandBuffer commands, std::byte* destination, const std::byte* source, uint64_t bytes,
                     Direction direction) const {
        const Buffers::Place to = (direction == Direction::to_host ? on_host_ : on_device_).find(destination);
        const Buffers::Place from = (direction == Direction::to_device ? on_host_ : on_device_).find(source);
        const VkBufferCopy region{from.offset, to.offset, bytes};
        vkCmdCopyBuffer(commands, from.buffer, to.buffer, 1, &region);
    }

    /// The buffer that takes commands now.
    VkCommandBuffer open() {
        if (current_.commands != VK_NULL_HANDLE) return current_.commands;
        current_.work = 0;
        command_count_ = 0;
        return current_.commands = computing_.begin_once();
    }

    void count_command() {
        if (++command_count_ >= most_commands_in_submission ||
            current_.work >= most_work_in_submission(traits_.multiprocessors) / 2)
            submit({});
    }

    /// What has been recorded, and then `replayed` if there is one.
    void submit(VkCommandBuffer replayed) { computing_.submit(std::exchange(current_.commands, {}), replayed); }

    Adapter adapter_;
    DeviceTraits traits_;
    std::shared_ptr<VkDevice_T> device_;
    Pipelines pipelines_;
    Buffers on_device_;
    Buffers on_host_;
    std::mutex submitting_;
    Timeline computing_;
    Timeline fetching_;
    /// The submission that fills each slot.
    uint64_t arrivals_[most_fetch_slots] = {};
    Queue current_{pipelines_};
    int32_t command_count_ = 0;
    bool after_kernel_ = false;
};

std::vector<DeviceInfo> list_vulkan_devices() {
    std::vector<DeviceInfo> infos;
    for (const Adapter& adapter : find_adapters()) infos.push_back(adapter.info());
    return infos;
}

std::unique_ptr<Device> open_vulkan_device(int32_t index, const DeviceOptions& options) {
    if (options.products == Products::fp8) fail("the Vulkan back end has no fp8 products");
    return make_device(std::make_unique<VulkanRuntime>(find_adapters().at(index), options));
}

}  // namespace
}  // namespace quern::gpu

QUERN_EXPORT_BACKEND(quern::Backend{quern::gpu::list_vulkan_devices, quern::gpu::open_vulkan_device})
