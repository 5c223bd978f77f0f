#include "backends/hip/video_memory.h"

#ifdef _WIN32
#include <dxgi1_4.h>
#include <wrl/client.h>

#include <algorithm>
#include <bit>
#endif

namespace quern::gpu {

uint64_t spilled_bytes([[maybe_unused]] const hip::DeviceProperties& card) {
#ifdef _WIN32
    Microsoft::WRL::ComPtr<IDXGIFactory4> factory;
    Microsoft::WRL::ComPtr<IDXGIAdapter3> adapter;
    DXGI_QUERY_VIDEO_MEMORY_INFO memory{};
    if (SUCCEEDED(CreateDXGIFactory1(IID_PPV_ARGS(factory.GetAddressOf()))) &&
        SUCCEEDED(factory->EnumAdapterByLuid(std::bit_cast<LUID>(card.luid), IID_PPV_ARGS(adapter.GetAddressOf()))) &&
        SUCCEEDED(adapter->QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &memory)))
        return memory.CurrentUsage - std::min(memory.Budget, memory.CurrentUsage);
#endif
    return 0;
}

}  // namespace quern::gpu
