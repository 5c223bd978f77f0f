#pragma once

#include <vulkan/vulkan.h>

#include <optional>
#include <vector>

#include "device/device.h"

namespace quern::gpu {

/// Throws an Error that names the action and the result.
void check(VkResult result, const char* action);

struct TileShape {
    int32_t rows = 0;
    int32_t columns = 0;
    int32_t depth = 0;
};

struct QueuePlace {
    uint32_t family = 0;
    uint32_t index = 0;
};

/// A physical device that has all that the shaders need, and what it has beyond that.
struct Adapter {
    VkPhysicalDevice handle = VK_NULL_HANDLE;
    VkPhysicalDeviceProperties properties{};
    VkPhysicalDeviceMemoryProperties memory{};
    DeviceInfo fixed_info;
    QueuePlace computing;
    /// For weights from the host. It is the same queue if the device has no other for them.
    QueuePlace fetching;
    /// Of a team, which is what the shaders are written for: 8, 16 or 32.
    int32_t lanes = 0;
    /// The same, or twice as many.
    int32_t subgroup_lanes = 0;
    bool must_request_lanes = false;
    /// Of a block: at least 512.
    int32_t most_threads = 0;
    /// An estimate, where the driver does not tell.
    int32_t multiprocessors = 0;
    /// Of its cooperative matrices of f16 with sums in f32.
    std::optional<TileShape> tile;
    /// Of those of signed bytes with sums in int32.
    std::optional<TileShape> int8_tile;
    /// Whether it loads a tile from transposed lines as fast as from straight ones.
    bool transposes_tiles = false;
    /// Whether the GEMV fetches a turn ahead. That gains on an H100. On Radeons it adds a tenth to the loop, and their
    /// waves already have several times the loads in flight that their memory needs.
    bool fetches_ahead = false;
    bool reports_budget = false;

    int32_t shared_bytes() const { return static_cast<int32_t>(properties.limits.maxComputeSharedMemorySize); }
    /// With the memory that is free now.
    DeviceInfo info() const;
    /// The first that has all of `needed` and is in `allowed`, preferring one that has `liked` and lacks `disliked`.
    uint32_t memory_type(uint32_t allowed, VkMemoryPropertyFlags needed, VkMemoryPropertyFlags liked,
                         VkMemoryPropertyFlags disliked) const;
    VkDevice create_device() const;
};

/// If there are devices but none will do, the Error says what each lacks.
std::vector<Adapter> find_adapters();

}  // namespace quern::gpu
