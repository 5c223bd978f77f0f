#include <string_view>

#include "backends/gpu/shared_kernels.h"
#include "backends/hip/queue.h"
// It needs the definitions above.
#include "backends/gpu/stream_runtime.h"
#include "device/plugin_export.h"

namespace quern::gpu {
namespace {

hipDeviceProp_t properties_of(int device) {
    hipDeviceProp_t properties{};
    check(hipGetDeviceProperties(&properties, device), "reading the device's properties");
    return properties;
}

/// Without the features that may follow it, as in gfx90a:xnack-.
std::string architecture_of(const hipDeviceProp_t& properties) {
    const std::string_view name = properties.gcnArchName;
    return std::string(name.substr(0, name.find(':')));
}

bool was_compiled_for(const std::string& architecture) {
    return std::string_view("," QUERN_HIP_ARCHITECTURES ",").find("," + architecture + ",") != std::string_view::npos;
}

DeviceInfo describe(int device) {
    DeviceInfo info = describe_stream_device(device, properties_of(device));
    for (const KernelFamily family : {KernelFamily::gemv, KernelFamily::gemm}) {
        info.tile_shapes[static_cast<size_t>(family)] = 2;
    }
    return info;
}

class HipRuntime final : public StreamRuntime {
public:
    HipRuntime(int device, const DeviceOptions& options) : StreamRuntime(device) {
        const hipDeviceProp_t properties = properties_of(device);
        const std::string architecture = architecture_of(properties);
        // HIP counts pairs of compute units.
        traits_ = {2 * properties.multiProcessorCount, static_cast<int32_t>(properties.sharedMemPerBlock),
                   architecture.starts_with("gfx12")   ? MatrixUnit::wmma_rdna4
                   : architecture.starts_with("gfx11") ? MatrixUnit::wmma_rdna3
                                                       : MatrixUnit::none,
                   options};
    }

    DeviceInfo info() const override { return describe(device_); }
    DeviceTraits traits() const override { return traits_; }
    const KernelTable& kernels() const override { return shared_kernels(); }

private:
    DeviceTraits traits_;
};

/// A Ryzen's integrated GPU is often there beside the card, and is no reason to fail.
std::vector<int> usable_devices() {
    int count = 0;
    if (const hipError_t status = hipGetDeviceCount(&count); status != hipSuccess) {
        fail("no AMD driver or GPU can be used: {}", hipGetErrorString(status));
    }
    std::vector<int> devices;
    for (int device = 0; device < count; ++device) {
        const hipDeviceProp_t properties = properties_of(device);
        if (properties.warpSize == warp_lanes && was_compiled_for(architecture_of(properties)))
            devices.push_back(device);
    }
    if (devices.empty() && count > 0) {
        if (const hipDeviceProp_t first = properties_of(0); first.warpSize != warp_lanes) {
            fail("the {} ({}) has waves of {} lanes, and the HIP kernels need {}; Vulkan runs such cards", first.name,
                 architecture_of(first), first.warpSize, warp_lanes);
        }
        fail("the plug-in was compiled for {}; configure with -DQUERN_HIP_ARCHITECTURES={}", QUERN_HIP_ARCHITECTURES,
             architecture_of(properties_of(0)));
    }
    return devices;
}

std::vector<DeviceInfo> list_hip_devices() {
    std::vector<DeviceInfo> infos;
    for (const int device : usable_devices()) infos.push_back(describe(device));
    return infos;
}

std::unique_ptr<Device> open_hip_device(int32_t index, const DeviceOptions& options) {
    if (options.eight_bit_products) fail("the HIP back end has no 8-bit products");
    return make_device(std::make_unique<HipRuntime>(usable_devices().at(index), options));
}

}  // namespace
}  // namespace quern::gpu

QUERN_EXPORT_BACKEND(quern::Backend{quern::gpu::list_hip_devices, quern::gpu::open_hip_device})
