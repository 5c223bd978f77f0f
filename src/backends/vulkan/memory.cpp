#include "backends/vulkan/memory.h"

#include "base/arithmetic.h"
#include "base/fail.h"
#include "base/units.h"

namespace quern::gpu {
namespace {

struct Allocation {
    explicit Allocation(VkDevice owner) : device(owner) {}

    VkDevice device;
    VkBuffer buffer = VK_NULL_HANDLE;
    VkDeviceMemory memory = VK_NULL_HANDLE;

    ~Allocation() {
        vkDestroyBuffer(device, buffer, nullptr);
        vkFreeMemory(device, memory, nullptr);
    }
};

}  // namespace

std::shared_ptr<std::byte> Buffers::allocate(uint64_t bytes) {
    const DeviceInfo& device = adapter_.fixed_info;
    const std::string action = fmt::format("allocating {} for {}", format_bytes(bytes), device.name);
    if (bytes > device.largest_buffer_bytes)
        fail("{} needs more than its largest buffer, {}", action, format_bytes(device.largest_buffer_bytes));
    const auto owned = std::make_shared<Allocation>(device_);
    const uint32_t families[] = {adapter_.computing.family, adapter_.fetching.family};
    const VkBufferCreateInfo buffer{
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = round_up(bytes, address_alignment),
        .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                 (on_host_ ? 0U : VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT),
        .sharingMode = families[0] == families[1] ? VK_SHARING_MODE_EXCLUSIVE : VK_SHARING_MODE_CONCURRENT,
        .queueFamilyIndexCount = 2,
        .pQueueFamilyIndices = families};
    check(vkCreateBuffer(device_, &buffer, nullptr, &owned->buffer), action.c_str());
    VkMemoryRequirements needs{};
    vkGetBufferMemoryRequirements(device_, owned->buffer, &needs);
    const uint32_t type =
        on_host_ ? adapter_.memory_type(needs.memoryTypeBits,
                                        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                                        VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 0)
                 : adapter_.memory_type(needs.memoryTypeBits, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0,
                                        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT);
    const VkMemoryAllocateFlagsInfo addressed{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                              VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo memory{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, on_host_ ? nullptr : &addressed,
                                      needs.size, type};
    check(vkAllocateMemory(device_, &memory, nullptr, &owned->memory), action.c_str());
    check(vkBindBufferMemory(device_, owned->buffer, owned->memory, 0), action.c_str());

    void* start = nullptr;
    if (on_host_) {
        check(vkMapMemory(device_, owned->memory, 0, VK_WHOLE_SIZE, 0, &start), action.c_str());
    } else {
        const VkBufferDeviceAddressInfo whose{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, owned->buffer};
        start =
            reinterpret_cast<void*>(vkGetBufferDeviceAddress(device_, &whose));  // NOLINT(performance-no-int-to-ptr)
    }
    buffers_[reinterpret_cast<uintptr_t>(start)] = owned->buffer;
    return {static_cast<std::byte*>(start),
            [this, owned](std::byte* freed) { buffers_.erase(reinterpret_cast<uintptr_t>(freed)); }};
}

Buffers::Place Buffers::find(const std::byte* address) const {
    const auto number = reinterpret_cast<uintptr_t>(address);
    const auto& [start, buffer] = *std::prev(buffers_.upper_bound(number));
    return {buffer, number - start};
}

}  // namespace quern::gpu
