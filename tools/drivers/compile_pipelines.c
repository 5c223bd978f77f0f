// Compiles compute pipelines with the first Vulkan device's driver, and writes its statistics and its assembly.
// Each line of standard input is one: LISTING SPIRV SUBGROUP_SIZE COUNT CONSTANT..., where a size of 0 is the driver's.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
#define CHECK(call) REQUIRE((call) == VK_SUCCESS)
#define EXTENSION(function) ((PFN_##function)vkGetDeviceProcAddr(device, #function))

enum { most_items = 512, most_code_bytes = 1 << 22, push_constant_bytes = 128 };

static VkDevice device;

/// With every feature that the device has, except the bounds checks, which Quern leaves off and which would add code.
static void open_device(void) {
    const VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo start = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    VkInstance instance;
    CHECK(vkCreateInstance(&start, NULL, &instance));
    uint32_t count = 1;
    VkPhysicalDevice card;
    REQUIRE(vkEnumeratePhysicalDevices(instance, &count, &card) >= 0 && count == 1);

    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, &matrices};
    VkPhysicalDeviceVulkan13Features v13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, &statistics};
    VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
    VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
    vkGetPhysicalDeviceFeatures2(card, &features);
    features.features.robustBufferAccess = v13.robustImageAccess = VK_FALSE;
    matrices.cooperativeMatrixRobustBufferAccess = VK_FALSE;

    const char* extensions[] = {VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME,
                                VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME};
    const VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1,
                                           .pQueuePriorities = &(float){1}};
    const VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     &features,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = matrices.cooperativeMatrix ? 2 : 1,
                                     .ppEnabledExtensionNames = extensions};
    CHECK(vkCreateDevice(card, &info, NULL, &device));
}

static VkShaderModule load_module(const char* path) {
    static uint32_t code[most_code_bytes / 4];
    FILE* file = fopen(path, "rb");
    REQUIRE(file != NULL);
    const VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                           .codeSize = fread(code, 1, sizeof code, file), .pCode = code};
    REQUIRE(feof(file));
    fclose(file);
    VkShaderModule module;
    CHECK(vkCreateShaderModule(device, &info, NULL, &module));
    return module;
}

static VkPipeline compile(VkPipelineLayout layout, VkShaderModule module, uint32_t subgroup_size, uint32_t count) {
    int32_t values[most_items];
    VkSpecializationMapEntry entries[most_items];
    REQUIRE(count <= most_items);
    for (uint32_t id = 0; id < count; ++id) {
        REQUIRE(scanf("%" SCNd32, &values[id]) == 1);
        entries[id] = (VkSpecializationMapEntry){id, 4 * id, 4};
    }
    const VkSpecializationInfo constants = {count, entries, sizeof *values * count, values};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL, subgroup_size};
    const VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .flags =
            VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, subgroup_size != 0 ? &size : NULL,
                  VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT, VK_SHADER_STAGE_COMPUTE_BIT, module,
                  "main", &constants},
        .layout = layout};
    VkPipeline pipeline;
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline));
    return pipeline;
}

static void write_statistics(FILE* listing, const VkPipelineExecutableInfoKHR* executable) {
    static VkPipelineExecutableStatisticKHR all[most_items];
    uint32_t count = most_items;
    for (uint32_t i = 0; i < count; ++i) all[i].sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR;
    CHECK(EXTENSION(vkGetPipelineExecutableStatisticsKHR)(device, executable, &count, all));
    for (uint32_t i = 0; i < count; ++i) {
        if (all[i].format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR)
            fprintf(listing, "# %s: %" PRIu64 "\n", all[i].name, all[i].value.u64);
    }
}

/// The first call gives the sizes of all the compiler's stages, and the second the text of those that have a buffer.
static void write_assembly(FILE* listing, const VkPipelineExecutableInfoKHR* executable) {
    VkPipelineExecutableInternalRepresentationKHR stages[8] = {0};
    uint32_t count = 8;
    for (uint32_t i = 0; i < count; ++i)
        stages[i].sType = VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR;
    CHECK(EXTENSION(vkGetPipelineExecutableInternalRepresentationsKHR)(device, executable, &count, stages));
    REQUIRE(count > 0 && strstr(stages[count - 1].name, "Assembly") != NULL);
    char* text = stages[count - 1].pData = calloc(stages[count - 1].dataSize + 1, 1);
    CHECK(EXTENSION(vkGetPipelineExecutableInternalRepresentationsKHR)(device, executable, &count, stages));
    fputs(text, listing);
    free(text);
}

int main(void) {
    open_device();
    const VkPushConstantRange arguments = {VK_SHADER_STAGE_COMPUTE_BIT, 0, push_constant_bytes};
    const VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
                                             .pPushConstantRanges = &arguments};
    VkPipelineLayout layout;
    CHECK(vkCreatePipelineLayout(device, &info, NULL, &layout));

    char listing_path[256];
    char code_path[256];
    uint32_t subgroup_size = 0;
    uint32_t count = 0;
    while (scanf("%255s %255s %u %u", listing_path, code_path, &subgroup_size, &count) == 4) {
        VkShaderModule module = load_module(code_path);
        const VkPipelineExecutableInfoKHR executable = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                                        .pipeline = compile(layout, module, subgroup_size, count)};
        FILE* listing = fopen(listing_path, "w");
        REQUIRE(listing != NULL);
        write_statistics(listing, &executable);
        write_assembly(listing, &executable);
        REQUIRE(fclose(listing) == 0);
        vkDestroyPipeline(device, executable.pipeline, NULL);
        vkDestroyShaderModule(device, module, NULL);
    }
    REQUIRE(feof(stdin));
}
