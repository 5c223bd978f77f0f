#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backends/vulkan/kernels.h"
#include "backends/vulkan/pipelines.h"
#include "base/fail.h"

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
    Pipelines& pipelines;
    VkCommandBuffer commands = VK_NULL_HANDLE;
    /// The arithmetic operations of its commands so far, at the worst.
    double work = 0;
};

/// A launch's arguments on Vulkan: a Variant as plain data, and the push constants.
struct ShaderCall {
    Arguments push_constants;
    double work = 0;
    Shader shader{};
    bool cooperative = false;
    int32_t constant_count = 0;
    std::array<int32_t, 32> constants{};
};

inline Variant variant_of(const Launch& launch) {
    const auto& call = launch.arguments<ShaderCall>();
    return {call.shader,
            launch.threads,
            {call.constants.begin(), call.constants.begin() + call.constant_count},
            call.cooperative};
}

inline void dispatch(const Launch& launch, Queue& queue) {
    const auto& call = launch.arguments<ShaderCall>();
    vkCmdBindPipeline(queue.commands, VK_PIPELINE_BIND_POINT_COMPUTE, queue.pipelines.get(variant_of(launch)));
    vkCmdPushConstants(queue.commands, queue.pipelines.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, argument_bytes,
                       call.push_constants.bytes.data());
    vkCmdDispatch(queue.commands, launch.grid.x, launch.grid.y, launch.grid.z);
    queue.work += call.work;
}

/// `work` counts against most_work_in_submission.
inline Launch launch(const char* name, const Variant& variant, const Arguments& arguments, Grid grid, double work = 0) {
    ShaderCall call{arguments, work, variant.shader, variant.cooperative,
                    static_cast<int32_t>(variant.constants.size())};
    if (variant.constants.size() > call.constants.size()) fail("{} has too many specialisation constants", name);
    std::ranges::copy(variant.constants, call.constants.begin());
    return Launch::of(name, dispatch, call, grid, variant.threads);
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

}  // namespace quern::gpu
