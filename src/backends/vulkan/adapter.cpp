#include "backends/vulkan/adapter.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "base/host_memory.h"
#include "base/units.h"

namespace quern::gpu {
namespace {

constexpr uint32_t intel = 0x8086;
constexpr uint32_t nvidia = 0x10de;

const char* meaning_of(VkResult result) {
    switch (result) {
        case VK_ERROR_OUT_OF_HOST_MEMORY:
            return "the host is out of memory";
        case VK_ERROR_OUT_OF_DEVICE_MEMORY:
            return "the device is out of memory";
        case VK_ERROR_DEVICE_LOST:
            return "the device was lost, as after a reset by its driver";
        case VK_ERROR_INCOMPATIBLE_DRIVER:
            return "no driver is installed";
        case VK_ERROR_INITIALIZATION_FAILED:
            return "the driver could not start";
        default:
            return "the driver refused";
    }
}

/// Calls one of Vulkan's functions that first count and then fill.
template <class Item, class Function, class... Args>
std::vector<Item> enumerate(const Item& blank, Function function, Args... args) {
    uint32_t count = 0;
    function(args..., &count, nullptr);
    std::vector<Item> items(count, blank);
    function(args..., &count, items.data());
    items.resize(count);
    return items;
}

/// Never destroyed, as the plug-in is never unloaded.
VkInstance instance() {
    static const VkInstance created = [] {
        const VkApplicationInfo application{
            .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "quern", .apiVersion = VK_API_VERSION_1_3};
        const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                        .pApplicationInfo = &application};
        VkInstance made = VK_NULL_HANDLE;
        check(vkCreateInstance(&info, nullptr, &made), "starting");
        return made;
    }();
    return created;
}

struct Features {
    VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
    VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
    VkPhysicalDeviceFeatures2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};

    std::vector<std::pair<const char*, VkBool32*>> needed() {
        return {{"shaderInt64", &all.features.shaderInt64},
                {"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
                {"shaderFloat16", &v12.shaderFloat16},
                {"bufferDeviceAddress", &v12.bufferDeviceAddress},
                {"timelineSemaphore", &v12.timelineSemaphore},
                {"vulkanMemoryModel", &v12.vulkanMemoryModel},
                {"shaderIntegerDotProduct", &v13.shaderIntegerDotProduct},
                {"subgroupSizeControl", &v13.subgroupSizeControl},
                {"computeFullSubgroups", &v13.computeFullSubgroups},
                {"maintenance4", &v13.maintenance4}};
    }
};

template <class Properties>
Properties properties_of(VkPhysicalDevice device, VkStructureType type) {
    Properties queried{type};
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &queried};
    vkGetPhysicalDeviceProperties2(device, &all);
    return queried;
}

#define QUERN_PROPERTIES(Name, TYPE) \
    properties_of<VkPhysicalDevice##Name>(adapter.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##TYPE)

bool has_extension(const Adapter& adapter, std::string_view name) {
    const auto all = enumerate(VkExtensionProperties{}, vkEnumerateDeviceExtensionProperties, adapter.handle, nullptr);
    return std::any_of(all.begin(), all.end(), [&](const auto& extension) { return extension.extensionName == name; });
}

void choose_lanes(Adapter& adapter, bool halves_subgroups) {
    const auto subgroups = QUERN_PROPERTIES(Vulkan11Properties, VULKAN_1_1_PROPERTIES);
    const auto sizes = QUERN_PROPERTIES(Vulkan13Properties, VULKAN_1_3_PROPERTIES);
    constexpr uint32_t operations = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((subgroups.subgroupSupportedOperations & operations) != operations)
        fail("lacks subgroup shuffles or arithmetic");
    adapter.must_request_lanes = sizes.minSubgroupSize != sizes.maxSubgroupSize &&
                                 (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
    uint32_t lanes = subgroups.subgroupSize;
    // Intel's matrix units are as wide as its smallest subgroup.
    if (adapter.must_request_lanes) {
        lanes =
            std::clamp(adapter.properties.vendorID == intel ? 8U : 32U, sizes.minSubgroupSize, sizes.maxSubgroupSize);
    }
    if (lanes < 8 || lanes > 64) fail("has subgroups of {}, where 8 to 64 are needed", lanes);
    adapter.subgroup_lanes = static_cast<int32_t>(lanes);
    adapter.lanes = adapter.subgroup_lanes / (lanes == 64 || halves_subgroups ? 2 : 1);
    uint32_t threads = adapter.properties.limits.maxComputeWorkGroupInvocations;
    if (adapter.must_request_lanes) threads = std::min(threads, sizes.maxComputeWorkgroupSubgroups * lanes);
    adapter.most_threads = static_cast<int32_t>(threads);
    // Some drivers promise more than they can address.
    adapter.fixed_info.largest_buffer_bytes =
        std::min<uint64_t>({subgroups.maxMemoryAllocationSize, sizes.maxBufferSize, 4095 * mebibyte});
}

void choose_queues(Adapter& adapter) {
    const auto families =
        enumerate(VkQueueFamilyProperties{}, vkGetPhysicalDeviceQueueFamilyProperties, adapter.handle);
    // A queue without graphics leaves the graphics queue to the desktop.
    const auto rank = [](const VkQueueFamilyProperties& family) {
        return (family.queueFlags & VK_QUEUE_COMPUTE_BIT) == 0    ? 0
               : (family.queueFlags & VK_QUEUE_GRAPHICS_BIT) != 0 ? 1
                                                                  : 2;
    };
    const auto best =
        std::max_element(families.begin(), families.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
    if (best == families.end() || rank(*best) == 0) fail("cannot compute");
    adapter.computing = {static_cast<uint32_t>(best - families.begin())};
    // A family that only transfers is the card's copy engine.
    const auto copying = std::find_if(families.begin(), families.end(), [](const VkQueueFamilyProperties& family) {
        return (family.queueFlags & ~(VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT)) == VK_QUEUE_TRANSFER_BIT;
    });
    adapter.fetching = copying != families.end() ? QueuePlace{static_cast<uint32_t>(copying - families.begin())}
                                                 : QueuePlace{adapter.computing.family, best->queueCount > 1 ? 1U : 0U};
}

int32_t count_multiprocessors(const Adapter& adapter) {
    if (has_extension(adapter, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
        return static_cast<int32_t>(
            QUERN_PROPERTIES(ShaderSMBuiltinsPropertiesNV, SHADER_SM_BUILTINS_PROPERTIES_NV).shaderSMCount);
    }
    if (has_extension(adapter, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
        return static_cast<int32_t>(
            QUERN_PROPERTIES(ShaderCoreProperties2AMD, SHADER_CORE_PROPERTIES_2_AMD).activeComputeUnitCount);
    }
    return adapter.fixed_info.kind == DeviceKind::emulated ? 1 : adapter.fixed_info.integrated ? 8 : 32;
}

std::optional<TileShape> find_tile([[maybe_unused]] const Adapter& adapter, [[maybe_unused]] bool of_bytes) {
    std::optional<TileShape> best;
#if QUERN_COOPERATIVE
    if (!has_extension(adapter, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) return best;
    const auto list = reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
        vkGetInstanceProcAddr(instance(), "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    const auto usable = [](uint32_t size) { return size == 8 || size == 16; };
    const auto operands = of_bytes ? VK_COMPONENT_TYPE_SINT8_KHR : VK_COMPONENT_TYPE_FLOAT16_KHR;
    const auto sums = of_bytes ? VK_COMPONENT_TYPE_SINT32_KHR : VK_COMPONENT_TYPE_FLOAT32_KHR;
    for (const auto& offered :
         enumerate(VkCooperativeMatrixPropertiesKHR{VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}, list,
                   adapter.handle)) {
        if (offered.AType != operands || offered.BType != operands || offered.CType != sums ||
            offered.ResultType != sums || offered.scope != VK_SCOPE_SUBGROUP_KHR ||
            offered.saturatingAccumulation != VK_FALSE)
            continue;
        if (!usable(offered.MSize) || !usable(offered.NSize) ||
            !(usable(offered.KSize) || (of_bytes && offered.KSize == 32)))
            continue;
        if (static_cast<int32_t>(offered.MSize) > adapter.lanes) continue;
        const TileShape tile{static_cast<int32_t>(offered.MSize), static_cast<int32_t>(offered.NSize),
                             static_cast<int32_t>(offered.KSize)};
        if (!best || tile.rows * tile.columns * tile.depth > best->rows * best->columns * best->depth) best = tile;
    }
#endif
    return best;
}

/// Throws an Error that says what the device lacks.
void examine(Adapter& adapter, size_t index, bool halves_subgroups = false) {
    if (adapter.properties.apiVersion < VK_API_VERSION_1_3) fail("lacks Vulkan 1.3");
    if (adapter.properties.limits.maxComputeWorkGroupInvocations < 512 || adapter.shared_bytes() < 32768) {
        fail("lacks blocks of 512 threads with 32 KiB of shared memory");
    }
    Features features;
    vkGetPhysicalDeviceFeatures2(adapter.handle, &features.all);
    for (const auto& [name, present] : features.needed()) {
        if (*present == VK_FALSE) fail("lacks {}", name);
    }
    vkGetPhysicalDeviceMemoryProperties(adapter.handle, &adapter.memory);
    DeviceInfo& info = adapter.fixed_info;
    info.kind = adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? DeviceKind::emulated : DeviceKind::gpu;
    info.integrated = adapter.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    choose_lanes(adapter, halves_subgroups);
    choose_queues(adapter);
    adapter.multiprocessors = count_multiprocessors(adapter);
    // A cooperative matrix belongs to a whole subgroup.
    adapter.tile = adapter.lanes == adapter.subgroup_lanes ? find_tile(adapter, false) : std::nullopt;
    if (adapter.tile && features.v12.shaderInt8 == VK_TRUE) adapter.int8_tile = find_tile(adapter, true);
    adapter.transposes_tiles = adapter.fetches_ahead = adapter.properties.vendorID == nvidia;
    adapter.reports_budget = has_extension(adapter, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);

    info.pushes_to_host = has_extension(adapter, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
    info.overhead_bytes = 256 * mebibyte;
    info.preferred_prompt_rows = adapter.multiprocessors >= 100                 ? 4096
                                 : adapter.multiprocessors > 16 && adapter.tile ? 2048
                                                                                : 256;
    info.tile_shapes[static_cast<size_t>(KernelFamily::gemv)] = 2;
    info.tile_shapes[static_cast<size_t>(KernelFamily::gemm)] = adapter.tile && adapter.lanes == 32 ? 3 : 1;
    info.tile_shapes[static_cast<size_t>(KernelFamily::attention)] =
        adapter.tile && adapter.lanes == 32 && adapter.shared_bytes() >= 48 * 1024 ? 2 : 1;
    const auto driver = QUERN_PROPERTIES(Vulkan12Properties, VULKAN_1_2_PROPERTIES);
    fmt::format_to_n(info.name, sizeof info.name - 1, "Vulkan{}", index);
    fmt::format_to_n(info.description, sizeof info.description - 1, "{}", adapter.properties.deviceName);
    fmt::format_to_n(
        info.driver, sizeof info.driver - 1, "{} {}, subgroups of {}{}, {}", driver.driverName, driver.driverInfo,
        adapter.subgroup_lanes, adapter.lanes == adapter.subgroup_lanes ? "" : " in two teams",
        adapter.tile ? fmt::format("{}x{}x{} matrices", adapter.tile->rows, adapter.tile->columns, adapter.tile->depth)
                     : "no matrices");
    if (QUERN_COOPERATIVE == 0 && has_extension(adapter, "VK_KHR_cooperative_matrix")) {
        fmt::format_to_n(info.advice, sizeof info.advice - 1,
                         "the shader compiler was too old for its matrix units, so prompts are slow; docs/backends.md "
                         "says how to get a newer one");
    }
    if (has_extension(adapter, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME)) {
        const auto bus = QUERN_PROPERTIES(PCIBusInfoPropertiesEXT, PCI_BUS_INFO_PROPERTIES_EXT);
        fmt::format_to_n(info.bus_address, sizeof info.bus_address - 1, "{:04x}:{:02x}:{:02x}.{}", bus.pciDomain,
                         bus.pciBus, bus.pciDevice, bus.pciFunction);
    }
}

}  // namespace

void check(VkResult result, const char* action) {
    if (result != VK_SUCCESS)
        fail("Vulkan failed in {}: {} (result {})", action, meaning_of(result), static_cast<int>(result));
}

uint32_t Adapter::memory_type(uint32_t allowed, VkMemoryPropertyFlags needed, VkMemoryPropertyFlags liked,
                              VkMemoryPropertyFlags disliked) const {
    for (const bool choosy : {true, false}) {
        for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
            const VkMemoryPropertyFlags flags = memory.memoryTypes[type].propertyFlags;
            if ((allowed >> type & 1U) == 0 || (flags & needed) != needed) continue;
            if (!choosy || (flags & (liked | disliked)) == liked) return type;
        }
    }
    fail("{} has no memory of the kind {:#x}", fixed_info.name, needed);
}

DeviceInfo Adapter::info() const {
    const uint32_t type =
        memory_type(UINT32_MAX, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT);
    const uint32_t heap = memory.memoryTypes[type].heapIndex;
    DeviceInfo result = fixed_info;
    result.free_bytes = result.total_bytes = memory.memoryHeaps[heap].size;
    if (reports_budget) {
        VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
        VkPhysicalDeviceMemoryProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, &budget};
        vkGetPhysicalDeviceMemoryProperties2(handle, &all);
        result.free_bytes = budget.heapBudget[heap] - std::min(budget.heapBudget[heap], budget.heapUsage[heap]);
        result.spilled_bytes = budget.heapUsage[heap] - std::min(budget.heapBudget[heap], budget.heapUsage[heap]);
    }
    if (result.kind == DeviceKind::emulated)
        result.free_bytes = std::min(result.total_bytes, host_memory_size().available_bytes);
    return result;
}

VkDevice Adapter::create_device() const {
    Features features;
    for (const auto& feature : features.needed()) *feature.second = VK_TRUE;
    std::vector<const char*> extensions;
    if (fixed_info.pushes_to_host) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
#if QUERN_COOPERATIVE
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, nullptr, VK_TRUE};
    if (tile) {
        features.v13.pNext = &matrices;
        features.v12.shaderInt8 = int8_tile ? VK_TRUE : VK_FALSE;
        extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    }
#endif
    const float priorities[] = {1, 1};
    const VkDeviceQueueCreateInfo queues[] = {
        {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, fetching.family, fetching.index + 1, priorities},
        {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, computing.family, 1, priorities}};
    const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                  .pNext = &features.all,
                                  .queueCreateInfoCount = fetching.family == computing.family ? 1U : 2U,
                                  .pQueueCreateInfos = queues,
                                  .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                  .ppEnabledExtensionNames = extensions.data()};
    VkDevice device = VK_NULL_HANDLE;
    check(vkCreateDevice(handle, &info, nullptr, &device), "opening the device");
    return device;
}

std::vector<Adapter> find_adapters() {
    std::vector<Adapter> all;
    for (VkPhysicalDevice handle : enumerate(VkPhysicalDevice{}, vkEnumeratePhysicalDevices, instance())) {
        vkGetPhysicalDeviceProperties(handle, &all.emplace_back(Adapter{handle}).properties);
    }
    // Emulated devices go last, so that a card's number does not depend on whether they are installed.
    std::stable_partition(all.begin(), all.end(), [](const Adapter& listed) {
        return listed.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
    });
    std::vector<Adapter> usable;
    std::string reasons;
    for (Adapter& adapter : all) {
        try {
            examine(adapter, usable.size());
            usable.push_back(adapter);
        } catch (const Error& error) {
            reasons += fmt::format("{}{} {}", reasons.empty() ? "" : "; ", adapter.properties.deviceName, error.what());
        }
    }
    // lavapipe cannot have 64 lanes. When it is given 16, it is listed again with teams of 8, to test the same code.
    if (!usable.empty() && usable.back().fixed_info.kind == DeviceKind::emulated && usable.back().lanes == 16) {
        Adapter halved{usable.back().handle, usable.back().properties};
        examine(halved, usable.size(), true);
        // NVIDIA's forms of attention and of the GEMV are tested here too.
        halved.transposes_tiles = halved.fetches_ahead = true;
        usable.push_back(halved);
    }
    if (usable.empty() && !reasons.empty()) throw Error(reasons);
    return usable;
}

}  // namespace quern::gpu
