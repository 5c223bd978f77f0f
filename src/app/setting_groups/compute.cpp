#include <array>

#include "app/setting_groups/groups.h"
#include "app/tensor_overrides.h"
#include "app/values.h"

namespace quern::setting_groups {
namespace {

void set_gpu_layers(Settings& s, Text v) {
    const int32_t layers = v == "auto" || v == "all" ? -1 : parse_int(v, -2);
    s.engine.fit.gpu_layers = v == "all" || layers == -2 ? INT32_MAX
                              : layers < 0               ? std::nullopt
                                                         : std::optional(layers);
}

// clang-format off
const auto compute_settings = std::to_array<Setting>({
    {"-dev, --device", "NAME,...", "LLAMA_ARG_DEVICE", "as many cards as needed",
     "The devices to use: CPU, CUDA0 or other names from --list-devices. A name may be repeated.",
     [](Settings& s, Text v) { s.engine.device = parse_devices(v); }},
    {"-sm, --split-mode", "none|layer|tensor", "LLAMA_ARG_SPLIT_MODE", "layer",
     "How several devices share the model: layer gives each some layers, and tensor is tensor parallel. row means tensor.",
     [](Settings& s, Text v) { s.engine.split.mode = parse_split_mode(v); }},
    {"-ts, --tensor-split", "N,...", "LLAMA_ARG_TENSOR_SPLIT", "by speed and memory",
     "Each device's proportion of the model, such as 3,1.",
     [](Settings& s, Text v) { s.engine.split.shares = parse_shares(v); }},
    {"-mg, --main-gpu", "N", "LLAMA_ARG_MAIN_GPU", "the last, or 0 with -sm none",
     "The index of the device that samples tokens and runs the drafter. With -sm none it is the only one used.",
     [](Settings& s, Text v) { s.engine.split.main_index = parse_int(v); }},
    {"--output-device", "NAME", "", "the last", "Like --main-gpu, but by the device's name.", [](Settings& s, Text v) { s.engine.split.main_name = v; }},
    {"--transport", "auto|peer|nccl|staged|relayed|peer-push|host-push", "", "auto",
     "How devices exchange data. The transport is tested at the start, even if it is named here.",
     [](Settings& s, Text v) { s.engine.split.transport = parse_transport(v); }},
    {"-ngl, --gpu-layers, --n-gpu-layers", "N", "LLAMA_ARG_N_GPU_LAYERS", "auto",
     "Layers whose weights are on the GPU: a number, all or auto. The KV cache of every layer stays on the GPU, except that 0 runs wholly on the CPU.", set_gpu_layers},
    {"-cmoe, --cpu-moe", "", "LLAMA_ARG_CPU_MOE", "off", "Keep all routed experts in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_expert_layers = parse_switch(v) ? std::optional(INT32_MAX) : std::nullopt; }},
    {"-ncmoe, --n-cpu-moe", "N", "LLAMA_ARG_N_CPU_MOE", "as few as needed",
     "Keep the routed experts of the first N layers in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_expert_layers = parse_int(v); }},
    {"--expert-cache", "MODE", "", "auto",
     "If a model's experts do not fit, keep them all in host RAM and the most recently used on the GPU too: on, off, auto or N%. auto times that against placing whole layers, at the model's first load. N% asks for a cache of that share of the experts.",
     [](Settings& s, Text v) { parse_expert_cache(v, s.engine.fit); }},
    {"--cpu-assist", "auto|on|off", "", "auto",
     "Let the CPU multiply some of a short prompt's experts while the GPU fetches the others from host RAM. auto does so where that should be faster.",
     [](Settings& s, Text v) { s.engine.fit.cpu_assists = parse_auto_switch(v); }},
    {"-ncffn, --n-cpu-ffn", "N", "LLAMA_ARG_N_CPU_FFN", "as few as needed",
     "Keep the feed-forward matrices of a dense model's first N layers in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_dense_layers = parse_int(v); }},
    {"--map-weights", "auto|on|off", "", "auto",
     "Keep the host's weights in a temporary file instead of RAM, which is slow. auto does so where they are larger than all of the RAM.",
     [](Settings& s, Text v) { s.engine.fit.maps_weights = parse_auto_switch(v); }},
    {"-ot, --override-tensor", "PATTERN=CPU,...", "LLAMA_ARG_OVERRIDE_TENSOR", "",
     "Taken as the --n-cpu-moe or --n-cpu-ffn that offloads as many weights as these regular expressions match, such as exps=CPU. May be repeated.",
     [](Settings& s, Text v) { add_tensor_overrides(v, s.model.tensor_overrides); }},
    {"-fit, --fit", "[on|off]", "LLAMA_ARG_FIT", "on",
     "Whether Quern may offload weights to host RAM by itself, to make a model fit.",
     [](Settings& s, Text v) { s.engine.fit.may_offload = parse_switch(v); }},
    {"-fitt, --fit-target", "MIB", "LLAMA_ARG_FIT_TARGET", "256, or 1024 with a display",
     "Memory to leave free on each device: one value for all, or a list.",
     [](Settings& s, Text v) {
         s.engine.fit.margins.clear();
         for (const Text part : split_list(v)) s.engine.fit.margins.push_back(parse_mebibytes(part));
     }},
    {"--memory-limit", "MIB", "", "", "The most memory to take on each device.",
     [](Settings& s, Text v) { s.engine.fit.limit_bytes = parse_mebibytes(v, 1); }},
    {"-t, --threads", "N", "LLAMA_ARG_THREADS", "one for each core", "CPU threads.",
     [](Settings& s, Text v) { s.engine.device_options.threads = std::max(0, parse_int(v, -1, 1024)); }},
    {"-c, --ctx-size", "N", "LLAMA_ARG_CTX_SIZE", "the model's, or what fits",
     "The size of the KV cache in tokens. All requests share it, and one may use all of it.",
     [](Settings& s, Text v) { s.engine.context = parse_int(v); }},
    {"-ub, --ubatch-size", "N", "LLAMA_ARG_UBATCH", "the device's choice", "The prefill batch size, in tokens.",
     [](Settings& s, Text v) { s.engine.prompt_rows = parse_int(v, 0, 1 << 16); }},
    {"-ctk, --cache-type-k", "TYPE", "LLAMA_ARG_CACHE_TYPE_K", "f16, or q8_0 if memory is short",
     "The KV cache's type for keys: f32, f16, bf16, q8_0, q5_1, q5_0, q4_1 or q4_0. iq4_nl means q4_0.",
     [](Settings& s, Text v) { s.engine.key_type = parse_kv_type(v); }},
    {"-ctv, --cache-type-v", "TYPE", "LLAMA_ARG_CACHE_TYPE_V", "f16, or q8_0 if memory is short",
     "The KV cache's type for values, with the same choices as for keys.",
     [](Settings& s, Text v) { s.engine.value_type = parse_kv_type(v); }},
    {"--kv-copy", "auto|on|off", "", "auto",
     "Let a GPU convert a layer's quantised KV cache to f16 once for a long prompt's batch, which changes no result. auto does so where memory is left over; on takes the room from the context.",
     [](Settings& s, Text v) { s.engine.fit.copies_kv = parse_auto_switch(v); }},
    {"--kernels", "best|portable|plain", "", "best",
     "portable uses only the kernels that all GPUs share, or only AVX2 on a CPU; plain also uses no matrix instructions.",
     [](Settings& s, Text v) { s.engine.device_options.set_level(parse_kernel_level(v)); }},
    {"--device-check", "SECONDS", "", "120",
     "The timeout for checking a GPU's kernels at its first use. A kernel that takes this long counts as hung; 0 skips the check.",
     [](Settings& s, Text v) { s.model.device_check_seconds = parse_int(v, 0, 86400); }},
    {"--products", "auto|bf16|int8|fp8", "", "auto",
     "The precision of a long prompt's matrix products. auto takes int8 on a GPU where a model's first load finds it faster and accurate. fp8 needs an NVIDIA card from the RTX 40 series or the H100 on, and loses the most.",
     [](Settings& s, Text v) { s.engine.device_options.products = parse_products(v); }},
    {"--warmup", "", "", "on", "Run the model once while loading, so that the first request is as fast as the rest.",
     [](Settings& s, Text v) { s.engine.warm_up = parse_switch(v); }, "--no-warmup"},
});
// clang-format on

}  // namespace

std::span<const Setting> compute() {
    return compute_settings;
}

}  // namespace quern::setting_groups
