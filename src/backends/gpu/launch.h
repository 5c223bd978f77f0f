#pragma once

#include <cstdint>
#include <functional>

#include "device/device.h"

namespace quern::gpu {

struct Grid {
    int32_t x = 1;
    int32_t y = 1;
    int32_t z = 1;
};

/// What a platform needs to start a kernel. Each defines its own.
struct Queue;

/// One kernel with its arguments, ready to be started any number of times.
struct Launch {
    const char* name = "";
    std::function<void(Queue&)> start;
    // For the trace, and for a batch that fills its shape.
    double bytes = 0;
    double flops = 0;
    /// It shares no memory with the launch before it, except what both only read, so it need not wait for that one.
    bool independent = false;
};

/// The instructions with which tiles are multiplied.
enum class MatrixUnit : uint8_t {
    none,
    mma,          ///< NVIDIA
    wmma_rdna3,   ///< AMD gfx11
    wmma_rdna4,   ///< AMD gfx12
    dpas,         ///< Intel Xe2
    cooperative,  ///< Vulkan's, of any vendor
};

struct DeviceTraits {
    int32_t multiprocessors = 0;
    int32_t shared_bytes = 0;  ///< the most that one block can have
    MatrixUnit unit = MatrixUnit::none;
    DeviceOptions options;
    /// For each multiprocessor, the blocks among which a small batch's attention splits the context.
    int32_t attention_blocks = 2;
    /// Of a subgroup, where the driver chooses.
    int32_t lanes = 32;

    MatrixUnit unit_for(KernelFamily family) const {
        return options[family].level == KernelLevel::plain ? MatrixUnit::none : unit;
    }
};

}  // namespace quern::gpu
