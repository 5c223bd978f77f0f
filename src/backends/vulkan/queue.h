#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backends/gpu/kernels.h"
#include "backends/vulkan/pipelines.h"

namespace quern::gpu {

/// A shader's push constants, in order. Addresses come first, so nothing needs padding.
struct Arguments {
    template <class... Values>
    explicit Arguments(Values... values) {
        // NOLINTBEGIN(bugprone-sizeof-expression): the size of the pointer itself is wanted
        static_assert((sizeof values + ...) <= argument_bytes);
        size_t offset = 0;
        ((std::memcpy(&bytes[offset], &values, sizeof values), offset += sizeof values), ...);
        // NOLINTEND(bugprone-sizeof-expression)
    }

    std::array<std::byte, argument_bytes> bytes{};
};

/// A float as a specialisation constant.
inline int32_t bits_of(float value) {
    return std::bit_cast<int32_t>(value);
}

/// The command buffer that is being recorded.
struct Queue {
    const Adapter& adapter;
    Pipelines& pipelines;
    VkCommandBuffer commands = VK_NULL_HANDLE;
    /// What it holds may take this many operations at the worst.
    double work = 0;
    /// If present, nothing is recorded, and this learns which variants would have been.
    std::set<Variant>* wanted = nullptr;

    void dispatch(const Variant& variant, const Arguments& arguments, Grid grid) {
        if (wanted != nullptr) return static_cast<void>(wanted->insert(variant));
        vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines.get(variant));
        vkCmdPushConstants(commands, pipelines.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, argument_bytes,
                           arguments.bytes.data());
        vkCmdDispatch(commands, grid.x, grid.y, grid.z);
    }
};

inline Launch launch(const char* name, const Variant& variant, const Arguments& arguments, Grid grid) {
    return {name, [=](Queue& queue) { queue.dispatch(variant, arguments, grid); }};
}

/// The pairs of a mixture of experts can be more than a grid's side.
inline Grid folded(Grid grid) {
    constexpr int32_t side = 32768;
    return {std::min(grid.x, side), grid.y, ceil_div(grid.x, side)};
}

/// Windows resets a GPU whose submission runs for two seconds. This much work takes a tenth of that or less.
inline double most_work_in_submission(int32_t multiprocessors) {
    return 5e10 * multiprocessors;
}

// What Vulkan has beside backends/gpu/kernels.h.

/// In parts that each fit a submission, however deep the context.
std::vector<Launch> attend_in_parts(const AttentionArgs& attention, const DeviceTraits& traits);

}  // namespace quern::gpu
