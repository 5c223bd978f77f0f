#pragma once

#include <string_view>

#include "backends/gpu/launch.h"

/// The compiled kernels that the plug-in carries, and their loading into AMD's runtime.
namespace quern::gpu {

/// Loads every kernel onto the thread's current device, for the life of the process.
void load_kernels(std::string_view architecture);

/// `kernel` is the host's address of a kernel whose one parameter is the launch's arguments.
void start_function(const void* kernel, const Launch& call, Queue& queue);

}  // namespace quern::gpu

/// Clang requires these two to be declared beside any kernel. Nothing calls the function.
struct KernelExtent {
    unsigned x, y, z;
};
extern "C" int hipLaunchKernel(const void* kernel, KernelExtent grid, KernelExtent block, void** arguments,
                               size_t shared_bytes, void* stream);
