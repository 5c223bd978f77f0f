#pragma once

#include <hip/hip_runtime_api.h>

#include <string>

#include "backends/gpu/launch.h"
#include "base/error.h"

#define QUERN_API(name) hip##name

namespace quern::gpu {

inline constexpr const char* platform_name = "HIP";

struct Queue {
    hipStream_t stream = nullptr;
};

inline void check(hipError_t status, const char* action) {
    if (status != hipSuccess) throw Error(std::string("HIP failed in ") + action + ": " + hipGetErrorString(status));
}

// clang-format off
inline hipError_t allocate_pinned(void** block, size_t bytes) { return hipHostMalloc(block, bytes, hipHostMallocPortable); }
inline hipError_t free_pinned(void* block) { return hipHostFree(block); }
inline hipError_t instantiate_graph(hipGraphExec_t* executable, hipGraph_t graph) { return hipGraphInstantiate(executable, graph, nullptr, nullptr, 0); }
// clang-format on

}  // namespace quern::gpu
