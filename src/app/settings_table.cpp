#include "app/settings_table.h"

#include <array>
#include <limits>

#include "app/sampler_order.h"
#include "app/tensor_overrides.h"
#include "app/values.h"
#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "base/log_context.h"
#include "base/units.h"
#include "text/chat_template.h"

namespace quern {
namespace {

using Text = std::string_view;

constexpr int64_t most_mebibytes = int64_t{1} << 40;

void append_list(std::vector<std::string>& list, Text text) {
    for (const auto part : split_list(text)) list.emplace_back(part);
}

std::string file_text(Text path) {
    auto text = read_text_file(std::string(path));
    if (text.empty()) fail("{} is empty", path);
    return text;
}

void set_gpu_layers(Settings& s, Text v) {
    const int32_t layers = v == "auto" || v == "all" ? -1 : parse_int(v, -2);
    s.engine.fit.gpu_layers = v == "all" || layers == -2 ? INT32_MAX
                              : layers < 0               ? std::nullopt
                                                         : std::optional(layers);
}

void set_load_mode(Settings& s, Text v) {
    const Text mode = parse_choice(v, "auto|none|mmap|mlock|mmap+mlock|dio");
    s.model.maps = mode == "auto" || mode.starts_with("mmap");
    s.engine.device_options.locks_memory = mode.ends_with("mlock");
}

uint64_t parse_mebibytes(Text v, int64_t least = 0) {
    return static_cast<uint64_t>(parse_long(v, least, most_mebibytes)) * mebibyte;
}

void set_seed(Settings& s, Text v) {
    const int64_t seed = parse_long(v, -1, std::numeric_limits<int64_t>::max());
    s.chat.sampling.seed = seed < 0 ? std::nullopt : std::optional<uint64_t>(seed);
}

void add_logit_bias(Settings& s, Text v) {
    const size_t sign = v.find_first_of("+-");
    if (sign == Text::npos) fail("expected a token, a sign and a bias, such as 15043+1, not '{}'", v);
    const float bias = parse_float(v.substr(sign), -std::numeric_limits<float>::infinity(), 1e9F);
    s.chat.sampling.logit_bias.push_back({parse_int(v.substr(0, sign)), bias});
}

void set_template(Settings& s, Text v) {
    if (ascii_upper(v) == "CHATML") v = chatml_template;
    if (v.find('{') == Text::npos) fail("expected Jinja text or chatml, the only built-in template, not '{}'", v);
    s.chat.template_text = v;
}

void set_host_cache(Settings& s, Text v) {
    const int64_t size = parse_long(v, -1, most_mebibytes);
    s.engine.cache.host_bytes = static_cast<uint64_t>(size < 0 ? most_mebibytes : size) * mebibyte;
    s.engine.cache.insists_on_host_bytes = true;
}

void add_keys(Settings& s, Text v) {
    // An unset shell variable must not leave the server open.
    if (split_list(v).empty()) fail("the key is empty");
    append_list(s.server.api_keys, v);
}

void add_key_file(Settings& s, Text v) {
    const size_t before = s.server.api_keys.size();
    const auto text = file_text(v);
    for (const auto line : split_list(text, '\n')) {
        if (!line.starts_with('#')) s.server.api_keys.emplace_back(line);
    }
    if (s.server.api_keys.size() == before) fail("{} holds no key", v);
}

void set_prefix(Settings& s, Text v) {
    if (!v.empty() && !v.starts_with('/')) fail("expected a path that starts with /, not '{}'", v);
    s.server.api_prefix = v.substr(0, v.find_last_not_of('/') + 1);
}

void set_verbosity(Settings& /*settings*/, Text v) {
    using log::Level;
    constexpr std::array levels{Level::off, Level::error, Level::warning, Level::info, Level::debug};
    log::set_level(levels.at(std::min(parse_int(v), 4)));
}

// clang-format off
const auto model_settings = std::to_array<Setting>({
    {"-m, --model", "PATH", "LLAMA_ARG_MODEL", "",
     "A GGUF file, any part of a split one, or a safetensors folder.",
     [](Settings& s, Text v) { s.model.path = v; s.model.hub_name.clear(); }},
    {"-hf, -hfr, --hf-repo", "OWNER/NAME[:QUANT]", "LLAMA_ARG_HF_REPO", "",
     "A model on Hugging Face, downloaded once into the hub's standard cache. If -m is given too, the later flag wins.",
     [](Settings& s, Text v) { s.model.hub_name = v; s.model.path.clear(); }},
    {"-hff, --hf-file", "FILE", "LLAMA_ARG_HF_FILE", "", "The file to download from the -hf repository.",
     [](Settings& s, Text v) { s.model.hub.file = v; }},
    {"-hft, --hf-token", "TOKEN", "", "HF_TOKEN", "The access token for gated and private models.",
     [](Settings& s, Text v) { s.model.hub.token = v; }},
    {"--offline", "", "LLAMA_ARG_OFFLINE", "off", "Use only models that are already downloaded.",
     [](Settings& s, Text v) { s.model.hub.offline = parse_switch(v); }},
    {"--quantize, --quantise", "TYPE", "", "as stored",
     "Quantise while loading, to a type of 'quern quantize' such as Q8_0 or Q4_K_M. Meant for safetensors folders.",
     [](Settings& s, Text v) { s.model.quantisation = v; }},
    {"--rope-scaling", "none|linear", "LLAMA_ARG_ROPE_SCALING_TYPE", "the model's",
     "The model's RoPE scaling is never changed: none refuses a model that has any, and linear does nothing. There is no YaRN.",
     [](Settings& s, Text v) { s.model.forbids_rope_scaling = parse_choice(v, "none|linear") == "none"; }},
    {"-mm, --mmproj", "PATH", "LLAMA_ARG_MMPROJ", "the model's, if found beside it",
     "The vision projector, for images.",
     [](Settings& s, Text v) { s.engine.vision.path = v; }},
    {"--mmproj-auto", "", "LLAMA_ARG_MMPROJ_AUTO", "on",
     "Look for a vision projector beside the model, and download it with -hf. Turning this off also cancels an earlier --mmproj.",
     [](Settings& s, Text v) {
         s.model.finds_projector = parse_switch(v);
         if (!s.model.finds_projector) s.engine.vision.path.clear();
     }, "--no-mmproj, --no-mmproj-auto"},
    {"--image-min-tokens", "N", "LLAMA_ARG_IMAGE_MIN_TOKENS", "64",
     "Enlarge a smaller image to this many tokens. A token covers 32 x 32 pixels.",
     [](Settings& s, Text v) { s.engine.vision.least_tokens = parse_int(v, 4, 16384); }},
    {"--image-max-tokens", "N", "LLAMA_ARG_IMAGE_MAX_TOKENS", "4096", "Shrink a larger image to this many tokens.",
     [](Settings& s, Text v) { s.engine.vision.most_tokens = parse_int(v, 4, 16384); }},
    {"--media-path", "FOLDER", "", "none", "A folder whose images requests may name, as file://NAME.", [](Settings& s, Text v) { s.chat.media_folder = v; }},
    {"--fetch-images", "", "", "off",
     "Let requests name images by http and https URLs. Clients can then reach any address that this machine can.",
     [](Settings& s, Text v) { s.chat.fetches_images = parse_switch(v); }},
    {"--mmap", "", "LLAMA_ARG_MMAP", "on", "Map the file while loading it. Plain reads are faster on some network drives.",
     [](Settings& s, Text v) { s.model.maps = parse_switch(v); }, "--no-mmap"},
    {"--mlock", "", "LLAMA_ARG_MLOCK", "off",
     "Keep a model that runs on the CPU from being swapped out. Weights offloaded from a GPU are always locked.",
     [](Settings& s, Text v) { s.engine.device_options.locks_memory = parse_switch(v); }},
    {"-lm, --load-mode", "MODE", "LLAMA_ARG_LOAD_MODE", "auto",
     "Sets --mmap and --mlock together: auto, none, mmap, mlock or mmap+mlock. dio means none.", set_load_mode},
});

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
    {"--transport", "auto|peer|nccl|staged|relayed", "", "auto",
     "How devices exchange data. The transport is tested at the start, even if it is named here.",
     [](Settings& s, Text v) { s.engine.split.transport = parse_transport(v); }},
    {"-ngl, --gpu-layers, --n-gpu-layers", "N", "LLAMA_ARG_N_GPU_LAYERS", "auto",
     "Layers whose weights are on the GPU: a number, all or auto. The KV cache of every layer stays on the GPU, except that 0 runs wholly on the CPU.", set_gpu_layers},
    {"-cmoe, --cpu-moe", "", "LLAMA_ARG_CPU_MOE", "off", "Keep all routed experts in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_expert_layers = parse_switch(v) ? std::optional(INT32_MAX) : std::nullopt; }},
    {"-ncmoe, --n-cpu-moe", "N", "LLAMA_ARG_N_CPU_MOE", "as few as needed",
     "Keep the routed experts of the first N layers in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_expert_layers = parse_int(v); }},
    {"-ncffn, --n-cpu-ffn", "N", "LLAMA_ARG_N_CPU_FFN", "as few as needed",
     "Keep the feed-forward matrices of a dense model's first N layers in host RAM.",
     [](Settings& s, Text v) { s.engine.fit.host_dense_layers = parse_int(v); }},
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
    {"--kernels", "best|portable|plain", "", "best",
     "portable uses only the kernels that all GPUs share, or only AVX2 on a CPU; plain also uses no matrix instructions.",
     [](Settings& s, Text v) { s.engine.device_options.set_level(parse_kernel_level(v)); }},
    {"--device-check", "SECONDS", "", "120",
     "The timeout for checking a GPU's kernels at its first use. A kernel that takes this long counts as hung; 0 skips the check.",
     [](Settings& s, Text v) { s.model.device_check_seconds = parse_int(v, 0, 86400); }},
    {"--products", "bf16|fp8", "", "bf16",
     "The precision of prefill GEMMs. fp8 applies to large batches on a GPU that supports it, and loses some accuracy.",
     [](Settings& s, Text v) { s.engine.device_options.eight_bit_products = parse_choice(v, "bf16|fp8") == "fp8"; }},
    {"--warmup", "", "", "on", "Run the model once while loading, so that the first request is as fast as the rest.",
     [](Settings& s, Text v) { s.engine.warm_up = parse_switch(v); }, "--no-warmup"},
});

const auto speculation_settings = std::to_array<Setting>({
    {"--spec-type", "TYPE,...", "LLAMA_ARG_SPEC_TYPE", "auto",
     "Where speculative decoding gets its drafts: auto, none, draft-mtp, draft-dflash, draft-simple or ngram-simple. The output is the same with each.",
     [](Settings& s, Text v) { parse_speculation(v, s.engine.speculation); }},
    {"-md, --model-draft, --spec-draft-model", "PATH", "LLAMA_ARG_SPEC_DRAFT_MODEL", "the model's, if found beside it",
     "The drafter: an mtp-*.gguf file, a DFlash drafter, or a small model with the same vocabulary.",
     [](Settings& s, Text v) { s.engine.speculation.draft_path = v; s.model.draft_hub_name.clear(); }},
    {"-hfd, -hfrd, --hf-repo-draft, --spec-draft-hf", "OWNER/NAME[:QUANT]", "LLAMA_ARG_SPEC_DRAFT_HF_REPO", "",
     "A drafter to download from Hugging Face.",
     [](Settings& s, Text v) { s.model.draft_hub_name = v; }},
    {"--spec-draft-n-max, --draft, --draft-n, --draft-max", "N", "LLAMA_ARG_DRAFT_MAX, LLAMA_ARG_SPEC_DRAFT_N_MAX", "15",
     "The most tokens to draft in one step. More than 15 means 15.",
     [](Settings& s, Text v) { s.engine.speculation.most_drafts = std::min(parse_int(v), most_draft_tokens); }},
    {"--spec-draft-n-min, --draft-min, --draft-n-min", "N", "LLAMA_ARG_DRAFT_MIN, LLAMA_ARG_SPEC_DRAFT_N_MIN", "0",
     "Draft at least this many tokens, even where that seems slower.",
     [](Settings& s, Text v) { s.engine.speculation.least_drafts = parse_int(v); }},
    {"--spec-history", "auto|full|sparse", "", "auto",
     "Whether the MTP layer sees all of a long prompt or only parts. auto means full if that slows prefill by at most 3%.",
     [](Settings& s, Text v) {
         using enum SpeculationSettings::History;
         const Text name = parse_choice(v, "auto|full|sparse");
         s.engine.speculation.history = name == "auto" ? automatic : name == "full" ? full : sparse;
     }},
});

const auto sampling_settings = std::to_array<Setting>({
    {"-n, --predict, --n-predict", "N", "LLAMA_ARG_N_PREDICT", "-1",
     "The most tokens in a reply; -1 goes on until the context is full.",
     [](Settings& s, Text v) { s.chat.sampling.max_tokens = std::max(-1, parse_int(v, -2)); }},
    {"--temp, --temperature", "X", "LLAMA_ARG_TEMPERATURE", "the model's",
     "The sampling temperature; 0 always takes the likeliest token.",
     [](Settings& s, Text v) { s.chat.sampling.temperature = parse_float(v, -1, 100); }},
    {"--top-k", "N", "LLAMA_ARG_TOP_K", "the model's", "Sample from the N likeliest tokens; 0 keeps all.",
     [](Settings& s, Text v) { s.chat.sampling.top_k = parse_int(v, -1); }},
    {"--top-p", "X", "LLAMA_ARG_TOP_P", "the model's",
     "Sample from the likeliest tokens whose probabilities add up to X.",
     [](Settings& s, Text v) { s.chat.sampling.top_p = parse_float(v, 0, 1); }},
    {"--min-p", "X", "LLAMA_ARG_MIN_P", "the model's", "Drop tokens less likely than X times the likeliest.",
     [](Settings& s, Text v) { s.chat.sampling.min_p = parse_float(v, 0, 1); }},
    {"--repeat-penalty", "X", "LLAMA_ARG_REPEAT_PENALTY", "the model's", "Divide the logits of recent tokens by X.",
     [](Settings& s, Text v) { s.chat.sampling.repeat_penalty = parse_float(v, 0.01F, 100); }},
    {"--presence-penalty", "X", "LLAMA_ARG_PRESENCE_PENALTY", "the model's", "Subtract X from the logits of recent tokens.",
     [](Settings& s, Text v) { s.chat.sampling.presence_penalty = parse_float(v, -100, 100); }},
    {"--frequency-penalty", "X", "LLAMA_ARG_FREQUENCY_PENALTY", "0", "Subtract X for each recent use of a token.",
     [](Settings& s, Text v) { s.chat.sampling.frequency_penalty = parse_float(v, -100, 100); }},
    {"--repeat-last-n", "N", "", "64", "How many recent tokens the penalties look at; -1 means all.",
     [](Settings& s, Text v) { s.chat.sampling.penalty_window = parse_int(v, -1); }},
    {"--samplers", "NAME;...", "", "penalties;top_k;top_p;min_p;temperature",
     "The samplers that run. An order that would give other results than the default's is refused.",
     [](Settings& s, Text v) { s.chat.sampling.samplers = parse_sampler_names(v); }},
    {"--sampler-seq, --sampling-seq", "LETTERS", "", "ekpmt", "Like --samplers, with one letter for each sampler.",
     [](Settings& s, Text v) { s.chat.sampling.samplers = parse_sampler_letters(v); }},
    {"-s, --seed", "N", "", "-1", "Makes replies repeatable; -1 takes a new seed for each.", set_seed},
    {"-l, --logit-bias", "TOKEN+X", "", "", "Add to a token's logit, as in 15043+1 or 15043-inf. May be repeated.",
     add_logit_bias},
    {"-r, --reverse-prompt, --stop", "TEXT", "", "", "End a reply before this text. May be repeated.",
     [](Settings& s, Text v) { s.chat.sampling.stop.emplace_back(v); }},
    {"--ignore-eos", "", "", "off", "Never let the model end its reply.",
     [](Settings& s, Text v) { s.chat.sampling.ignore_eos = parse_switch(v); }},
    {"--grammar", "GBNF", "", "", "A grammar that replies must follow.",
     [](Settings& s, Text v) { s.chat.grammar = v; }},
    {"--grammar-file", "PATH", "", "", "A file with a GBNF grammar that replies must follow.",
     [](Settings& s, Text v) { s.chat.grammar = file_text(v); }},
    {"-j, --json-schema", "JSON", "", "", "A JSON schema that replies must fit.",
     [](Settings& s, Text v) { s.chat.json_schema = v; }},
    {"-jf, --json-schema-file", "PATH", "", "", "A file with a JSON schema that replies must fit.",
     [](Settings& s, Text v) { s.chat.json_schema = file_text(v); }},
});

const auto chat_settings = std::to_array<Setting>({
    {"-rea, --reasoning", "[on|off|auto]", "LLAMA_ARG_REASONING", "auto",
     "Whether the model thinks before it answers; auto leaves it to the template.",
     [](Settings& s, Text v) {
         s.chat.reasoning.enabled = v == "auto" ? std::nullopt : std::optional(parse_switch(v));
     }},
    {"--reasoning-effort", "LEVEL", "LLAMA_ARG_REASONING_EFFORT", "the template's",
     "none, minimal, low, medium, high, xhigh or max. A template gets the nearest level that it knows.",
     [](Settings& s, Text v) {
         const auto level = parse_choice(v, "default|none|minimal|low|medium|high|xhigh|max");
         s.chat.reasoning.effort = level == "default" ? std::nullopt : std::optional(std::string(level));
     }},
    {"--reasoning-budget", "N", "LLAMA_ARG_THINK_BUDGET", "-1", "The most tokens of reasoning; -1 means no limit.",
     [](Settings& s, Text v) { s.chat.reasoning.budget = parse_int(v, -1); }},
    {"--reasoning-budget-message", "TEXT", "LLAMA_ARG_THINK_BUDGET_MESSAGE", "",
     "Text added to the reasoning when its budget runs out.",
     [](Settings& s, Text v) { s.chat.budget_message = v; }},
    {"--reasoning-preserve", "", "LLAMA_ARG_REASONING_PRESERVE", "the template's",
     "Keep the reasoning of earlier turns in the prompt, if the template can.",
     [](Settings& s, Text v) { s.chat.reasoning.preserve = parse_switch(v); }, "--no-reasoning-preserve"},
    {"--reasoning-format", "auto|deepseek|none", "LLAMA_ARG_THINK", "auto",
     "none leaves the reasoning in the content; the others put it in reasoning_content. deepseek-legacy means deepseek.",
     [](Settings& s, Text v) { s.chat.extract_reasoning = parse_choice(v, "auto|deepseek|deepseek-legacy|none") != "none"; }},
    {"--chat-template", "JINJA", "LLAMA_ARG_CHAT_TEMPLATE", "the model's", "A Jinja chat template, or chatml.", set_template},
    {"--chat-template-file", "PATH", "LLAMA_ARG_CHAT_TEMPLATE_FILE", "", "A file with a Jinja chat template.",
     [](Settings& s, Text v) { s.chat.template_text = file_text(v); }},
    {"--chat-template-kwargs", "JSON", "LLAMA_ARG_CHAT_TEMPLATE_KWARGS", "", "An object of variables for the template.",
     [](Settings& s, Text v) { s.chat.template_variables = v; }},
    {"--prefill-assistant", "", "LLAMA_ARG_PREFILL_ASSISTANT", "on",
     "Continue a final assistant message rather than answer it.",
     [](Settings& s, Text v) { s.chat.continue_assistant = parse_switch(v); }, "--no-prefill-assistant"},
});

const auto cache_settings = std::to_array<Setting>({
    {"--cache-prompt", "", "LLAMA_ARG_CACHE_PROMPT", "on",
     "Reuse the KV cache of earlier prompts, unless a request's cache_prompt says otherwise.",
     [](Settings& s, Text v) { s.chat.use_cache = parse_switch(v); }, "--no-cache-prompt"},
    {"-ctxcp, --ctx-checkpoints, --swa-checkpoints", "N", "LLAMA_ARG_CTX_CHECKPOINTS", "32",
     "The most snapshots of the recurrent state to keep for one conversation. 0 turns off all prompt reuse.",
     [](Settings& s, Text v) { s.engine.cache.checkpoints = parse_int(v); }},
    {"-cram, --cache-ram", "MIB", "LLAMA_ARG_CACHE_RAM", "8192, or half the free memory if that is less",
     "Host memory for cached prompts; 0 turns that tier off, and -1 lifts the limit.", set_host_cache},
    {"--cache-disk", "MIB", "", "32768",
     "Disk space for cached prompts, which then survive a restart; 0 turns that tier off.",
     [](Settings& s, Text v) {
         s.engine.cache.disk_bytes = parse_mebibytes(v);
     }},
    {"--cache-dir", "PATH", "", "~/.cache/quern/prompts",
     "The folder for cached prompts on disk. The default follows XDG_CACHE_HOME.",
     [](Settings& s, Text v) { s.engine.cache.disk_folder = v; }},
    {"--idle-prefill", "", "", "on",
     "While idle, prefill each conversation as the template will show it in the next turn.",
     [](Settings& s, Text v) { s.chat.idle_prefill = parse_switch(v); }, "--no-idle-prefill"},
});

const auto server_settings = std::to_array<Setting>({
    {"--host", "ADDRESS", "LLAMA_ARG_HOST", "127.0.0.1", "Where to listen. Beyond loopback, set --api-key too.",
     [](Settings& s, Text v) { s.server.host = v; }},
    {"--port", "N", "LLAMA_ARG_PORT", "8080", "The port to listen on; 0 takes any free port, and logs it.",
     [](Settings& s, Text v) { s.server.port = parse_int(v, 0, 65535); }},
    {"-a, --alias", "NAME", "LLAMA_ARG_ALIAS", "the file's name", "The model's name in replies.",
     [](Settings& s, Text v) { s.model.alias = v.substr(0, v.find(',')); }},
    {"-np, --parallel", "N", "LLAMA_ARG_N_PARALLEL", "8 on a GPU and 4 on a CPU, if they fit",
     "The number of slots, or requests that run at once.",
     [](Settings& s, Text v) { s.engine.slots = std::max(0, parse_int(v, -1, 256)); }},
    {"--queue", "N", "", "128", "Requests that may wait for their turn; more get status 429.",
     [](Settings& s, Text v) { s.server.queue_limit = parse_int(v, 0, 512); }},
    {"--api-key", "KEY,...", "LLAMA_API_KEY", "", "API keys. Every route but /health then needs one of them.", add_keys},
    {"--api-key-file", "PATH", "LLAMA_ARG_API_KEY_FILE", "", "A file of API keys: one on each line, # for comments.",
     add_key_file},
    {"--cors-origins", "ORIGIN,...", "LLAMA_ARG_CORS_ORIGINS", "none",
     "Web pages that may call the server, such as https://chat.example.org, localhost for any local page, or *.",
     [](Settings& s, Text v) { append_list(s.server.allowed_origins, v); }},
    {"--allowed-hosts", "NAME,...", "", "", "Public DNS names by which clients reach the server, or *.",
     [](Settings& s, Text v) { append_list(s.server.allowed_hosts, v); }},
    {"--ssl-key-file", "PATH", "LLAMA_ARG_SSL_KEY_FILE", "", "A PEM private key, to serve HTTPS.",
     [](Settings& s, Text v) { s.server.tls_key_file = v; }},
    {"--ssl-cert-file", "PATH", "LLAMA_ARG_SSL_CERT_FILE", "", "The PEM certificate chain for --ssl-key-file.",
     [](Settings& s, Text v) { s.server.tls_certificate_file = v; }},
    {"--api-prefix", "PATH", "LLAMA_ARG_API_PREFIX", "", "Serve every route under this path.", set_prefix},
    {"-to, --timeout", "SECONDS", "LLAMA_ARG_TIMEOUT", "120",
     "Close a connection whose client neither sends nor reads for this long. Time spent computing its reply does not count.",
     [](Settings& s, Text v) { s.server.timeout_seconds = parse_int(v, 1); }},
    {"--slots", "", "LLAMA_ARG_ENDPOINT_SLOTS", "on", "Serve GET /slots.",
     [](Settings& s, Text v) { s.server.slots_route = parse_switch(v); }, "--no-slots"},
    {"--slot-save-path", "PATH", "LLAMA_ARG_SLOT_SAVE_PATH", "", "A folder in which POST /slots may save and restore sequences.",
     [](Settings& s, Text v) { s.server.slot_folder = v; }},
    {"--ui, --webui", "", "LLAMA_ARG_WEBUI, LLAMA_ARG_UI", "on", "Serve the console at /, and its routes under /api.",
     [](Settings& s, Text v) { s.server.console = parse_switch(v); }, "--no-ui, --no-webui"},
    {"--models-dir", "FOLDER", "LLAMA_ARG_MODELS_DIR", "", "A folder in which the console finds models. It may be repeated.",
     [](Settings& s, Text v) { s.server.model_folders.emplace_back(v); }},
    {"--sleep-idle-seconds", "SECONDS", "", "never", "Unload the model after this long without a request. The next one loads it again.",
     [](Settings& s, Text v) { s.server.idle_seconds = std::max(0, parse_int(v, -1)); }},
    {"--keep-prompts", "", "", "off", "Let the console's inspector show the text of recent requests.",
     [](Settings& s, Text v) { s.server.keeps_prompts = parse_switch(v); }},
    {"--pooling", "last|mean", "LLAMA_ARG_POOLING", "the model's, or last", "How /v1/embeddings pools tokens.",
     [](Settings& s, Text v) {
         s.server.pooling = parse_choice(v, "last|mean") == "mean" ? Pooling::mean : Pooling::last;
     }},
});

const auto logging_settings = std::to_array<Setting>({
    {"-v, --verbose, --log-verbose", "", "", "off", "Log details too. Prompts and keys are never logged.",
     [](Settings&, Text) { log::set_level(log::Level::debug); }},
    {"-lv, --verbosity, --log-verbosity", "N", "LLAMA_ARG_LOG_VERBOSITY", "3",
     "1 logs errors, 2 warnings too, 3 progress and 4 details.", set_verbosity},
    {"--log-file", "PATH", "LLAMA_ARG_LOG_FILE", "", "Also add the log to the end of this file.",
     [](Settings&, Text v) { log::set_file(std::string(v)); }},
    {"--log-disable", "", "", "off", "Log nothing.", [](Settings&, Text) { log::set_level(log::Level::off); }},
});
// clang-format on

}  // namespace

std::string_view title_of(SettingGroup group) {
    constexpr std::array titles{"Model", "Compute",      "Speculation", "Sampling",
                                "Chat",  "Prompt cache", "Server",      "Logging"};
    return titles.at(static_cast<size_t>(group));
}

std::span<const Setting> settings_in(SettingGroup group) {
    const std::array<std::span<const Setting>, 8> groups{model_settings,    compute_settings, speculation_settings,
                                                         sampling_settings, chat_settings,    cache_settings,
                                                         server_settings,   logging_settings};
    return groups.at(static_cast<size_t>(group));
}

}  // namespace quern
