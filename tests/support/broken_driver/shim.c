// Preloaded, this makes a healthy Vulkan driver a broken one. It uses no symbol of ggml. One bug is compiled in:
//
//   KERNELS   a regular expression for the names of the pipelines that have the bug
//   WHEN      an expression that says which of their dispatches have it
//   SHADER    statements that change the pipeline: calls from spirv_edits.h, or writes to `spec`
//   DISPATCH  statements that change `groups` or `push`
//
// `name` is the pipeline's name, `spec` its specialization constants, `push` the words of the push constants and
// `groups` the workgroup counts. With BROKEN_DRIVER_LOG=FILE, every dispatch adds a line with those to the file.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <regex.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <vulkan/vulkan_core.h>

#include "spirv_edits.h"

enum { MAX_WORDS = 64, LOGGED_WORDS = 28 };

typedef struct Module {
    struct Module *next;
    VkShaderModule handle;
    Code code;
} Module;

typedef struct Pipeline {
    struct Pipeline *next;
    VkPipeline handle, broken;
    VkDevice device;
    VkPipelineLayout layout;
    Code code;
    uint32_t spec[MAX_WORDS], spec_count;
    char *name;
    bool aimed_at;
} Pipeline;

// Newest first, since a driver may give out a destroyed object's handle again.
static Module *modules;
static Pipeline *pipelines;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// llama.cpp records a dispatch's constants, its pipeline and the dispatch itself in a row, on one thread.
static __thread Pipeline *bound;
static __thread uint32_t pushed[MAX_WORDS], pushed_bytes;

// RTLD_NEXT would miss a loader that came in with a backend's dlopen.
#define REAL(function) \
    ({ \
        static PFN_##function real; \
        if (!real) real = (PFN_##function)dlsym(dlopen("libvulkan.so.1", RTLD_LAZY), #function); \
        real; \
    })

#define ADD(list, item) \
    ({ \
        pthread_mutex_lock(&lock); \
        item->next = list, list = item; \
        pthread_mutex_unlock(&lock); \
    })

#define FIND(list, wanted) \
    ({ \
        pthread_mutex_lock(&lock); \
        __auto_type item = list; \
        while (item && item->handle != wanted) item = item->next; \
        pthread_mutex_unlock(&lock); \
        item; \
    })

// Shaders hold no names, but with this variable llama.cpp gives the driver a name for each pipeline.
__attribute__((constructor)) static void ask_for_names(void) { setenv("GGML_VK_DEBUG_MARKERS", "1", 1); }

static VkResult set_name(VkDevice device, const VkDebugUtilsObjectNameInfoEXT *info) {
    if (info->objectType != VK_OBJECT_TYPE_PIPELINE) return VK_SUCCESS;
    Pipeline *pipeline = FIND(pipelines, (VkPipeline)info->objectHandle);
    regex_t kernels;
    if (regcomp(&kernels, KERNELS, REG_EXTENDED | REG_NOSUB)) abort();
    pipeline->name = strdup(info->pObjectName);
    pipeline->aimed_at = !regexec(&kernels, pipeline->name, 0, NULL, 0);
    regfree(&kernels);
    return VK_SUCCESS;
}

static void ignore_label(void) {}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info,
                              const VkAllocationCallbacks *allocator, VkShaderModule *handle) {
    VkResult result = REAL(vkCreateShaderModule)(device, info, allocator, handle);
    Module *module = calloc(1, sizeof *module);
    module->handle = *handle;
    append(&module->code, info->pCode, info->codeSize / 4);
    ADD(modules, module);
    return result;
}

VkResult vkCreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                  const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *allocator,
                                  VkPipeline *handles) {
    VkResult result = REAL(vkCreateComputePipelines)(device, cache, count, infos, allocator, handles);
    for (uint32_t i = 0; i < count; i++) {
        Pipeline *pipeline = malloc(sizeof *pipeline);
        *pipeline = (Pipeline){.handle = handles[i], .device = device, .layout = infos[i].layout, .name = "unnamed"};
        pipeline->code = FIND(modules, infos[i].stage.module)->code;
        const VkSpecializationInfo *spec = infos[i].stage.pSpecializationInfo;
        pipeline->spec_count = spec ? spec->mapEntryCount : 0;  // llama.cpp's are words, numbered from 0
        if (pipeline->spec_count) memcpy(pipeline->spec, spec->pData, spec->dataSize);
        ADD(pipelines, pipeline);
    }
    return result;
}

// A second pipeline, because the name comes only after the first is made, and WHEN may spare some dispatches.
static VkPipeline broken(Pipeline *pipeline) {
    if (pipeline->broken) return pipeline->broken;
    uint32_t spec[MAX_WORDS];
    memcpy(spec, pipeline->spec, sizeof spec);
    shader = pipeline->code;
    SHADER;
    if (shader.words == pipeline->code.words && !memcmp(spec, pipeline->spec, sizeof spec))
        return pipeline->broken = pipeline->handle;

    VkSpecializationMapEntry entries[MAX_WORDS];
    for (uint32_t i = 0; i < MAX_WORDS; i++) entries[i] = (VkSpecializationMapEntry){i, 4 * i, 4};
    VkSpecializationInfo constants = {pipeline->spec_count, entries, 4 * pipeline->spec_count, spec};
    VkShaderModuleCreateInfo module = {
        VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = 4 * shader.count, .pCode = shader.words};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .layout = pipeline->layout,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .pName = "main", .pSpecializationInfo = &constants}};
    if (REAL(vkCreateShaderModule)(pipeline->device, &module, NULL, &info.stage.module) ||
        REAL(vkCreateComputePipelines)(pipeline->device, VK_NULL_HANDLE, 1, &info, NULL, &pipeline->broken))
        abort();
    return pipeline->broken;
}

void vkCmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline handle) {
    bound = FIND(pipelines, handle);
    REAL(vkCmdBindPipeline)(commands, point, handle);
}

void vkCmdPushConstants(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages, uint32_t offset,
                        uint32_t bytes, const void *values) {
    memcpy((char *)pushed + offset, values, bytes);
    pushed_bytes = offset + bytes;
    REAL(vkCmdPushConstants)(commands, layout, stages, offset, bytes, values);
}

static void log_words(FILE *file, const char *label, const uint32_t *words, uint32_t count) {
    for (uint32_t i = 0; i < MIN(count, LOGGED_WORDS); i++) fprintf(file, "%s%u", i ? "," : label, words[i]);
}

static void log_dispatch(bool hit, const uint32_t *groups) {
    const char *path = getenv("BROKEN_DRIVER_LOG");
    FILE *file = path ? fopen(path, "a") : NULL;
    if (!file) return;
    fprintf(file, "%s %s", hit ? "broken" : "sound", bound->name);
    log_words(file, " groups=", groups, 3);
    log_words(file, " spec=", bound->spec, bound->spec_count);
    log_words(file, " push=", pushed, pushed_bytes / 4);
    fputc('\n', file);
    fclose(file);
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    const char *name = bound->name;
    const uint32_t *spec = bound->spec;
    uint32_t groups[] = {x, y, z}, push[MAX_WORDS];
    memcpy(push, pushed, sizeof push);
    bool hit = bound->aimed_at && (WHEN);
    log_dispatch(hit, groups);
    if (!hit) return REAL(vkCmdDispatch)(commands, x, y, z);

    DISPATCH;
    REAL(vkCmdBindPipeline)(commands, VK_PIPELINE_BIND_POINT_COMPUTE, broken(bound));
    REAL(vkCmdPushConstants)(commands, bound->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, pushed_bytes, push);
    REAL(vkCmdDispatch)(commands, groups[0], groups[1], groups[2]);
    REAL(vkCmdBindPipeline)(commands, VK_PIPELINE_BIND_POINT_COMPUTE, bound->handle);
}

static PFN_vkVoidFunction wrapper(const char *name) {
#define WRAP(function) if (!strcmp(name, #function)) return (PFN_vkVoidFunction)function
    WRAP(vkGetInstanceProcAddr);
    WRAP(vkGetDeviceProcAddr);
    WRAP(vkCreateShaderModule);
    WRAP(vkCreateComputePipelines);
    WRAP(vkCmdBindPipeline);
    WRAP(vkCmdPushConstants);
    WRAP(vkCmdDispatch);
    if (!strcmp(name, "vkSetDebugUtilsObjectNameEXT")) return (PFN_vkVoidFunction)set_name;
    return strstr(name, "DebugUtilsLabelEXT") ? ignore_label : NULL;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
    return wrapper(name) ?: REAL(vkGetInstanceProcAddr)(instance, name);
}

PFN_vkVoidFunction vkGetDeviceProcAddr(VkDevice device, const char *name) {
    return wrapper(name) ?: REAL(vkGetDeviceProcAddr)(device, name);
}
