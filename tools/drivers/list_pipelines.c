// Preloaded, this takes a Vulkan program's compute pipelines in place of the driver. It writes each one's SPIR-V into
// the current folder as NUMBER.spv, and reports on standard output, as lines of JSON, when one is created or bound. The
// driver thus compiles only those that compile_pipelines is later given, once for all runs of the program.

#include <inttypes.h>
#include <stdio.h>
#include <vulkan/vulkan.h>

/// Quern compiles on several threads.
static _Atomic uintptr_t last_handle;

VkResult vkCreateShaderModule(VkDevice, const VkShaderModuleCreateInfo* info, const VkAllocationCallbacks*,
                              VkShaderModule* module) {
    char name[32];
    *module = (VkShaderModule)++last_handle;
    snprintf(name, sizeof name, "%" PRIuPTR ".spv", (uintptr_t)*module);
    FILE* file = fopen(name, "wb");
    if (file == NULL) return VK_ERROR_UNKNOWN;
    const size_t written = fwrite(info->pCode, info->codeSize, 1, file);
    return fclose(file) == 0 && written == 1 ? VK_SUCCESS : VK_ERROR_UNKNOWN;
}

static uint32_t required_subgroup_size(const VkPipelineShaderStageCreateInfo* stage) {
    for (const VkBaseInStructure* next = stage->pNext; next != NULL; next = next->pNext) {
        if (next->sType == VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO)
            return ((const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo*)next)->requiredSubgroupSize;
    }
    return 0;
}

/// Quern's constants are 32 bits each, and numbered in order from 0.
VkResult vkCreateComputePipelines(VkDevice, VkPipelineCache, uint32_t count, const VkComputePipelineCreateInfo* infos,
                                  const VkAllocationCallbacks*, VkPipeline* pipelines) {
    for (uint32_t i = 0; i < count; ++i) {
        const VkPipelineShaderStageCreateInfo* stage = &infos[i].stage;
        pipelines[i] = (VkPipeline)++last_handle;
        flockfile(stdout);
        printf("{\"created\": %" PRIuPTR ", \"module\": %" PRIuPTR ", \"subgroup\": %u, \"constants\": [",
               (uintptr_t)pipelines[i], (uintptr_t)stage->module, required_subgroup_size(stage));
        const int32_t* constants = stage->pSpecializationInfo->pData;
        for (uint32_t id = 0; id < stage->pSpecializationInfo->mapEntryCount; ++id)
            printf("%s%d", id == 0 ? "" : ", ", constants[id]);
        puts("]}");
        funlockfile(stdout);
    }
    return VK_SUCCESS;
}

void vkCmdBindPipeline(VkCommandBuffer, VkPipelineBindPoint, VkPipeline pipeline) {
    printf("{\"bound\": %" PRIuPTR "}\n", (uintptr_t)pipeline);
}

void vkCmdDispatch(VkCommandBuffer, uint32_t, uint32_t, uint32_t) {}
void vkDestroyShaderModule(VkDevice, VkShaderModule, const VkAllocationCallbacks*) {}
void vkDestroyPipeline(VkDevice, VkPipeline, const VkAllocationCallbacks*) {}
