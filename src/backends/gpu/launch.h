#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>

#include "device/device.h"

namespace quern::gpu {

struct Grid {
    int32_t x = 1;
    int32_t y = 1;
    int32_t z = 1;
};

/// The stream or command buffer on which kernels are started. Each platform defines it.
struct Queue;
/// What a platform knows of its device beyond DeviceTraits. Only Vulkan defines it.
struct Adapter;

/// One kernel with its arguments, as plain data that can be started any number of times.
struct Launch {
    using Starter = void (*)(const Launch& launch, Queue& queue);
    static constexpr size_t most_argument_bytes = 512;

    const char* name = "";
    /// Says which kernel it is. It alone knows the type of the arguments.
    Starter starter = nullptr;
    Grid grid;
    int32_t threads = 0;  ///< in a block
    int32_t shared_bytes = 0;
    /// It shares no memory with the launch before it, except what both only read, so it need not wait for that one.
    bool independent = false;
    // For the trace, and for a batch that fills its shape.
    double bytes = 0;
    double flops = 0;
    alignas(16) std::byte argument_storage[most_argument_bytes] = {};

    template <class Values>
    static Launch of(const char* name, Starter starter, const Values& values, Grid grid = {}, int32_t threads = 0,
                     size_t shared_bytes = 0) {
        static_assert(std::is_trivially_copyable_v<Values>);
        static_assert(sizeof(Values) <= most_argument_bytes && alignof(Values) <= 16);
        Launch made{name, starter, grid, threads, static_cast<int32_t>(shared_bytes)};
        new (made.argument_storage) Values(values);
        return made;
    }

    template <class Values>
    const Values& arguments() const {
        return *std::launder(reinterpret_cast<const Values*>(argument_storage));
    }

    void start(Queue& queue) const { starter(*this, queue); }
};

static_assert(std::is_trivially_copyable_v<Launch>);

/// The instructions with which tiles are multiplied.
enum class MatrixUnit : uint8_t {
    none,
    mma,          ///< NVIDIA
    wmma_rdna3,   ///< AMD gfx11
    wmma_rdna4,   ///< AMD gfx12
    dpas,         ///< Intel Xe2
    cooperative,  ///< Vulkan's, of any vendor
};

/// No platform has a larger DeviceTraits::attention_blocks.
inline constexpr int32_t most_attention_blocks = 4;

struct DeviceTraits {
    int32_t multiprocessors = 0;
    int32_t shared_bytes = 0;  ///< the most that one block can have
    MatrixUnit unit = MatrixUnit::none;
    DeviceOptions options;
    /// For each multiprocessor, the blocks among which a small batch's attention splits the context.
    int32_t attention_blocks = 2;
    /// Of a subgroup, where the driver chooses.
    int32_t lanes = 32;
    const Adapter* adapter = nullptr;
    /// Windows resets a GPU that it cannot interrupt for two seconds, so a launch of attention takes no more
    /// floating-point operations than this for each multiprocessor. One that manages only 250 GFLOP/s takes 0.8 s.
    double most_work_in_launch = 2e11;
    /// Where attention gains from an op::KvCopy with fewer queries than the operation names, it takes one from here.
    int32_t least_kv_copy_queries = INT32_MAX;

    MatrixUnit unit_for(KernelFamily family) const {
        return options[family].level == KernelLevel::plain ? MatrixUnit::none : unit;
    }
};

}  // namespace quern::gpu
