#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "backends/gpu/launch.h"
#include "base/error.h"

#define QUERN_API(name) cuda##name

namespace quern::gpu {

inline constexpr const char* platform_name = "CUDA";

struct Queue {
    cudaStream_t stream = nullptr;
    /// Whether a kernel may start before the one before it has finished: programmatic dependent launch.
    bool overlaps = false;
};

inline void check(cudaError_t status, const char* action) {
    if (status != cudaSuccess) throw Error(std::string("CUDA failed in ") + action + ": " + cudaGetErrorString(status));
}

// clang-format off
inline cudaError_t allocate_pinned(void** block, size_t bytes) { return cudaMallocHost(block, bytes); }
inline cudaError_t free_pinned(void* block) { return cudaFreeHost(block); }
inline cudaError_t instantiate_graph(cudaGraphExec_t* executable, cudaGraph_t graph) { return cudaGraphInstantiate(executable, graph); }
// clang-format on

/// `function` is a kernel whose one parameter is the launch's arguments.
void start_function(const void* function, const Launch& call, Queue& queue);

}  // namespace quern::gpu
