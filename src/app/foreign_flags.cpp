#include <array>

#include "app/settings_table.h"
#include "app/values.h"
#include "base/fail.h"
#include "base/log.h"

namespace quern {
namespace {

using enum ForeignFlag::Treatment;

constexpr auto flags = std::to_array<ForeignFlag>({
    {satisfied, "--jinja, --repack, -kvo, --kv-offload, --op-offload, --perf"},
    {satisfied, "-cb, --cont-batching, -kvu, --kv-unified, --no-context-shift, --cache-idle-slots"},
    {satisfied, "--metrics, --embedding, --embeddings, -bs, --backend-sampling, --no-skip-chat-parsing"},
    {satisfied, "-no-ag, --no-agent"},
    {satisfied, "--no-ui-mcp-proxy, --no-webui-mcp-proxy, --log-timestamps, --log-prefix"},
    {satisfied, "-fa, --flash-attn", "[on|off|auto]"},

    {ignored, "-b, --batch-size", "N", "LLAMA_ARG_BATCH"},
    {ignored, "-tb, --threads-batch, --threads-http, --poll, --poll-batch, --prio, --prio-batch", "N"},
    {ignored, "-C, --cpu-mask, -Cr, --cpu-range, --cpu-strict, --numa", "X"},
    {ignored, "-Cb, --cpu-mask-batch, -Crb, --cpu-range-batch, --cpu-strict-batch", "X"},
    {ignored, "-dio, --direct-io, -ndio, --no-direct-io, -nr, --no-repack, --no-host"},
    {ignored, "-nkvo, --no-kv-offload, --no-op-offload, --swa-full, --no-perf, --check-tensors"},
    {ignored, "-nocb, --no-cont-batching, -no-kvu, --no-kv-unified, --no-cache-idle-slots"},
    {ignored, "-dt, --defrag-thold, --keep, --cache-reuse", "X"},
    {ignored, "-cms, --checkpoint-min-step, -sps, --slot-prompt-similarity", "N"},
    {ignored, "-fitc, --fit-ctx", "N"},
    {ignored, "-ot, --override-tensor", "X"},
    {ignored, "--mtmd-batch-max-tokens", "X"},
    {ignored, "--mmproj-offload, --no-mmproj-offload"},
    {ignored, "--spec-draft-p-min, --draft-p-min, --spec-draft-p-split, --draft-p-split", "X"},
    {ignored, "-ngld, --gpu-layers-draft, --n-gpu-layers-draft, --spec-draft-ngl", "N"},
    {ignored, "-devd, --device-draft, --spec-draft-device, -td, --threads-draft, --spec-draft-threads", "X"},
    {ignored, "-ctkd, --cache-type-k-draft, --spec-draft-type-k, -ctvd, --cache-type-v-draft, --spec-draft-type-v",
     "X"},
    {ignored, "--spec-ngram-mod-n-min, --spec-ngram-mod-n-max, --spec-ngram-mod-n-match", "N"},
    {ignored, "--spec-ngram-simple-size-n, --spec-ngram-simple-size-m, --spec-ngram-simple-min-hits", "N"},
    {ignored, "--spec-ngram-map-k-size-n, --spec-ngram-map-k-size-m, --spec-ngram-map-k-min-hits", "N"},
    {ignored, "--spec-ngram-map-k4v-size-n, --spec-ngram-map-k4v-size-m, --spec-ngram-map-k4v-min-hits", "N"},
    {ignored, "-lcs, --lookup-cache-static, -lcd, --lookup-cache-dynamic", "PATH"},
    {ignored, "--spec-default, --spec-draft-backend-sampling, --no-spec-draft-backend-sampling"},
    {ignored, "--props, --reuse-port, --cors-credentials, --no-cors-credentials, --no-jinja"},
    {ignored, "--path, --ui-config, --webui-config, --ui-config-file, --webui-config-file, --tags", "X"},
    {ignored, "--cors-methods, --cors-headers, --sse-ping-interval, --log-file, --log-prompts-dir", "X"},
    {ignored, "--log-colors", "[on|off|auto]"},
    {ignored, "--no-log-prefix, --no-log-timestamps, -e, --escape, --no-escape"},
    // These only adjust samplers that are refused below.
    {ignored, "--xtc-threshold, --dynatemp-exp, --mirostat-lr, --mirostat-ent, --adaptive-decay", "X"},
    {ignored, "--dry-base, --dry-allowed-length, --dry-penalty-last-n, --dry-sequence-breaker", "X"},

    {refused, "--typical, --typical-p", "X", "", "1"},
    {refused, "--top-nsigma, --top-n-sigma, --adaptive-target", "X", "", "-1"},
    {refused, "--xtc-probability, --dry-multiplier, --dynatemp-range, --mirostat", "X", "", "0"},
    {refused, "--samplers, --sampler-seq, --sampling-seq", "LIST"},
    {refused, "--rope-scaling", "TYPE", "LLAMA_ARG_ROPE_SCALING_TYPE"},
    {refused, "--rope-scale", "X", "LLAMA_ARG_ROPE_SCALE", "1"},
    {refused, "--rope-freq-base", "X", "LLAMA_ARG_ROPE_FREQ_BASE", "0"},
    {refused, "--rope-freq-scale", "X", "LLAMA_ARG_ROPE_FREQ_SCALE", "0"},
    {refused, "--yarn-orig-ctx", "N", "LLAMA_ARG_YARN_ORIG_CTX", "0"},
    {refused, "--yarn-ext-factor, --yarn-attn-factor, --yarn-beta-slow, --yarn-beta-fast", "X", "", "-1"},
    {refused, "--lora, --lora-scaled, --control-vector, --control-vector-scaled, --override-kv", "X"},
    {refused, "--context-shift", "", "LLAMA_ARG_CONTEXT_SHIFT", "off"},
    {refused, "--rerank, --reranking", "", "LLAMA_ARG_RERANKING", "off"},
    {refused, "-sp, --special, --skip-chat-parsing, --spm-infill, -ag, --agent, --ui-mcp-proxy, --webui-mcp-proxy"},
    {refused, "--embd-normalize", "N", "", "2"},
    {refused, "-mu, --model-url", "URL", "LLAMA_ARG_MODEL_URL"},
    {refused, "-mmu, --mmproj-url", "URL", "LLAMA_ARG_MMPROJ_URL"},
    {refused, "-dr, --docker-repo, --rpc, --models-preset, --models-max", "X"},
    {refused, "--tools, --tools-runtime, --mcp-servers-config, --mcp-servers-json", "X"},
});

bool means_the_same(std::string_view given, std::string_view neutral) {
    if (neutral == "off") return !parse_switch(given);
    if (neutral.empty()) return false;
    return parse_float(given, -1e9F, 1e9F) == parse_float(neutral, -1e9F, 1e9F);
}

}  // namespace

void ForeignFlag::apply(std::string_view name, std::string_view given) const {
    if (treatment == satisfied || means_the_same(given, neutral)) return;
    if (treatment == refused) fail("Quern does not support this, and leaving it out would change the results");
    log::warning("{} has no effect in Quern", name);
}

std::span<const ForeignFlag> foreign_flags() {
    return flags;
}

}  // namespace quern
