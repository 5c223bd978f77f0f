#pragma once

#include <map>
#include <memory>

#include "backends/vulkan/adapter.h"

namespace quern::gpu {

/// Buffers of one kind, known by their addresses: on the device, or mapped on the host.
class Buffers {
public:
    struct Place {
        VkBuffer buffer;
        VkDeviceSize offset;
    };

    Buffers(const Adapter& adapter, VkDevice device, bool on_host)
        : adapter_(adapter), device_(device), on_host_(on_host) {}

    /// The result must not outlive this.
    std::shared_ptr<std::byte> allocate(uint64_t bytes);
    Place find(const std::byte* address) const;

private:
    const Adapter& adapter_;
    VkDevice device_;
    bool on_host_;
    /// By where each starts.
    std::map<uintptr_t, VkBuffer> buffers_;
};

}  // namespace quern::gpu
