#include <algorithm>

#include "app/open_model.h"
#include "app/setting_groups/groups.h"
#include "app/tensor_overrides.h"
#include "app/values.h"
#include "base/fail.h"
#include "base/log.h"
#include "bench/report.h"
#include "cli/commands.h"
#include "device/loader.h"
#include "engine/executor.h"

namespace quern::cli {
namespace {

using Text = std::string_view;
using Change = std::function<void(Settings&)>;

constexpr int32_t most_tokens = 1 << 24;

/// Comma-separated numbers and llama-bench's ranges: first-last, first-last+step, first-last*factor.
std::vector<int32_t> parse_numbers(Text list, int32_t least, int32_t most) {
    std::vector<int32_t> numbers;
    for (const Text item : split_list(list)) {
        const size_t dash = item.find('-', 1);
        const size_t sign = item.find_first_of("+*", dash);
        const int32_t first = parse_int(item.substr(0, dash), least, most);
        const int32_t last =
            dash == Text::npos ? first : parse_int(item.substr(dash + 1, sign - dash - 1), first, most);
        const bool multiplies = sign != Text::npos && item[sign] == '*';
        const int32_t step = sign == Text::npos ? 1 : parse_int(item.substr(sign + 1), multiplies ? 2 : 1);
        for (int64_t value = first; value <= last; value = multiplies ? value * step : value + step) {
            if (numbers.size() == 1000) fail("a sweep may have at most 1000 values");
            numbers.push_back(static_cast<int32_t>(value));
        }
    }
    if (numbers.empty()) fail("expected a number");
    return numbers;
}

/// Each axis of settings needs the model to be loaded again; each axis of tests does not.
struct Sweep {
    std::vector<Change> models, devices, modes, shares, mains, transports, layers, experts, expert_caches, assists,
        threads, batches, keys, values, kv_copies, kernels, shapes, products, speculations, drafts;
    std::vector<int32_t> prompts, generations, depths, streams, rows;
    std::vector<bench::Test> pairs;
    Settings base{
        .model = {.finds_projector = false},
        .engine = {
            .key_type = TensorType::f16, .value_type = TensorType::f16, .speculation = SpeculationSettings::none()}};
    bench::Method method;
    std::string format = "md";
    std::string error_format = "none";

    std::vector<Settings> settings() const {
        std::vector<Settings> all{base};
        for (const auto* axis : {&models,    &devices,       &modes,   &shares,   &mains,        &transports, &layers,
                                 &experts,   &expert_caches, &assists, &threads,  &batches,      &keys,       &values,
                                 &kv_copies, &kernels,       &shapes,  &products, &speculations, &drafts}) {
            if (axis->empty()) continue;
            for (const Settings& before : std::exchange(all, {})) {
                for (const Change& change : *axis) change(all.emplace_back(before));
            }
        }
        return all;
    }

    std::vector<bench::Test> tests() const {
        const auto given_or = [](const std::vector<int32_t>& given, int32_t fallback) {
            return given.empty() ? std::vector{fallback} : given;
        };
        std::vector<bench::Test> all;
        for (const int32_t depth : given_or(depths, 0)) {
            if (depth > 0 && !rows.empty()) fail("--rows cannot be combined with a depth");
            for (const int32_t prompt : given_or(prompts, 512)) all.push_back({prompt, 0, depth});
            for (const int32_t generated : given_or(generations, 128)) {
                for (const int32_t count : given_or(streams, 1)) all.push_back({0, generated, depth, count});
                for (const int32_t count : rows) all.push_back({0, generated, depth, 1, count});
            }
            for (const bench::Test& pair : pairs) all.push_back({pair.prompt, pair.generated, depth});
        }
        std::erase_if(all, [](const bench::Test& test) { return test.tokens() == 0; });
        return all;
    }
};

/// A flag whose values, between commas, each become a change of the settings.
Flag axis(Text spellings, Text value, std::string help, std::vector<Change>& changes, void (*set)(Settings&, Text)) {
    return {spellings, value, std::move(help), [&changes, set](Text list) {
                for (const Text item : split_list(list)) {
                    Settings checked;
                    set(checked, item);
                    changes.emplace_back([set, kept = std::string(item)](Settings& settings) { set(settings, kept); });
                }
            }};
}

Flag numbers(Text spellings, std::string help, std::vector<int32_t>& values, int32_t least, int32_t most) {
    return {spellings, "N,...", std::move(help), [&values, least, most](Text list) {
                for (const int32_t number : parse_numbers(list, least, most)) values.push_back(number);
            }};
}

Flag numeric_axis(Text spellings, std::string help, std::vector<Change>& changes, int32_t least,
                  void (*set)(Settings&, int32_t)) {
    return {spellings, "N,...", std::move(help), [&changes, least, set](Text list) {
                for (const int32_t number : parse_numbers(list, least, 1 << 16)) {
                    changes.emplace_back([=](Settings& settings) { set(settings, number); });
                }
            }};
}

void force_tile_shape(Settings& settings, int32_t shape) {
    settings.model.device_check_seconds = 0;
    for (KernelChoice& family : settings.engine.device_options.kernels) family.tile_shape = shape;
}

/// A family of kernels that lacks the forced shape takes its first.
void fit_tile_shapes(EngineSettings& settings) {
    auto& families = settings.device_options.kernels;
    const int32_t shape = families[0].tile_shape;
    if (shape == 0) return;
    const DeviceInfo device = find_device(settings.device);
    if (shape >= std::ranges::max(device.tile_shapes)) fail("{} has no tile shape {}", device.name, shape);
    for (size_t i = 0; i < kernel_families; ++i) families[i].tile_shape = shape < device.tile_shapes[i] ? shape : 0;
}

std::vector<Flag> flags_of(Sweep& sweep) {
    const auto add_pair = [&](Text pair) {
        const auto parts = split_list(pair);
        if (parts.size() != 2) fail("expected two numbers, such as 512,128");
        sweep.pairs.push_back({parse_int(parts[0], 0, most_tokens), parse_int(parts[1], 0, most_tokens)});
    };
    // clang-format off
    return {
        axis("-m, --model", "PATH,...", "GGUF files or safetensors folders.", sweep.models, [](Settings& s, Text v) { s.model.path = v; }),
        axis("-hf, -hfr, --hf-repo", "NAME,...", "Models on Hugging Face, as OWNER/NAME[:QUANT].", sweep.models,
             [](Settings& s, Text v) { s.model.hub_name = v; }),
        {"-hff, --hf-file", "FILE", "The file to take from that repository.", [&](Text v) { sweep.base.model.hub.file = v; }},
        {"-hft, --hf-token", "TOKEN", "Default: HF_TOKEN.", [&](Text v) { sweep.base.model.hub.token = v; }},
        numbers("-p, --n-prompt", "Prompt tokens to read. Default: 512.", sweep.prompts, 0, most_tokens),
        numbers("-n, --n-gen", "Tokens to generate. Default: 128.", sweep.generations, 0, most_tokens),
        {"-pg", "PP,TG", "Read a prompt and then generate, timed together.", add_pair},
        numbers("-d, --n-depth", "Tokens already in the context. Default: 0.", sweep.depths, 0, most_tokens),
        numbers("--streams", "Requests that generate at once. Default: 1.", sweep.streams, 1, 256),
        numbers("--rows", "Also generate this many rows of one sequence in each step.", sweep.rows, 2, max_generated_rows),
        {"-r, --repetitions", "N", "Default: 5.", [&](Text v) { sweep.method.repetitions = parse_int(v, 1, 10000); }},
        axis("-dev, --device", "NAME,...", "Devices from --list-devices; CUDA0/CUDA1 takes both. Default: as many cards as needed.", sweep.devices,
             [](Settings& s, Text v) { s.engine.device = parse_devices(v); }),
        axis("-sm, --split-mode", "none,layer,tensor", "As for 'quern serve'.", sweep.modes, [](Settings& s, Text v) { s.engine.split.mode = parse_split_mode(v); }),
        axis("-ts, --tensor-split", "N/N,...", "Each device's share.", sweep.shares, [](Settings& s, Text v) { s.engine.split.shares = parse_shares(v); }),
        numeric_axis("-mg, --main-gpu", "As for 'quern serve'.", sweep.mains, 0, [](Settings& s, int32_t n) { s.engine.split.main_index = n; }),
        axis("--transport", "NAME,...", "As for 'quern serve'.", sweep.transports, [](Settings& s, Text v) { s.engine.split.transport = parse_transport(v); }),
        numeric_axis("-ngl, --n-gpu-layers", "As for 'quern serve'. 0 runs on the CPU.", sweep.layers, -1,
                     [](Settings& s, int32_t n) { s.engine.fit.gpu_layers = n < 0 ? std::nullopt : std::optional(n); }),
        numeric_axis("-ncmoe, --n-cpu-moe", "Layers whose experts stay on the host.", sweep.experts, 0,
                     [](Settings& s, int32_t n) { s.engine.fit.host_expert_layers = n; }),
        axis("--expert-cache", "auto,on,off,N%", "As for 'quern serve'.", sweep.expert_caches, [](Settings& s, Text v) { parse_expert_cache(v, s.engine.fit); }),
        axis("--cpu-assist", "auto,on,off", "As for 'quern serve'.", sweep.assists, [](Settings& s, Text v) { s.engine.fit.cpu_assists = parse_auto_switch(v); }),
        {"--memory-limit", "MIB", "As for 'quern serve'.", [&](Text v) { sweep.base.engine.fit.limit_bytes = setting_groups::parse_mebibytes(v, 1); }},
        {"-ot, --override-tensor", "PATTERN=CPU;...", "As for 'quern serve', with semicolons between rules.",
         [&](Text v) { for (const Text rule : split_list(v, ';')) add_tensor_overrides(rule, sweep.base.model.tensor_overrides); }},
        numeric_axis("-t, --threads", "CPU threads. Default: one for each core.", sweep.threads, 0,
                     [](Settings& s, int32_t n) { s.engine.device_options.threads = std::min(n, 1024); }),
        numeric_axis("-ub, --ubatch-size", "Prompt tokens in one step. Default: the device's choice.", sweep.batches, 0,
                     [](Settings& s, int32_t n) { s.engine.prompt_rows = n; }),
        axis("-ctk, --cache-type-k", "TYPE,...", "Default: f16.", sweep.keys, [](Settings& s, Text v) { s.engine.key_type = parse_kv_type(v); }),
        axis("-ctv, --cache-type-v", "TYPE,...", "Default: f16.", sweep.values, [](Settings& s, Text v) { s.engine.value_type = parse_kv_type(v); }),
        axis("--kv-copy", "auto,on,off", "As for 'quern serve'.", sweep.kv_copies, [](Settings& s, Text v) { s.engine.fit.copies_kv = parse_auto_switch(v); }),
        axis("--kernels", "best,portable,plain", "As for 'quern serve'.", sweep.kernels,
             [](Settings& s, Text v) { s.engine.device_options.set_level(parse_kernel_level(v)); }),
        numeric_axis("--tile-shape", "Take this tile shape, and skip the first load's check. Default: that check's choice.", sweep.shapes, 0, force_tile_shape),
        axis("--products", "auto,bf16,int8,fp8", "As for 'quern serve'.", sweep.products,
             [](Settings& s, Text v) { s.engine.device_options.products = parse_products(v); }),
        axis("--spec-type", "TYPE,...", "As for 'quern serve', one source at a time. Default: none.", sweep.speculations,
             [](Settings& s, Text v) { parse_speculation(v, s.engine.speculation); }),
        {"-md, --model-draft", "PATH", "As for 'quern serve'.", [&](Text v) { sweep.base.engine.speculation.draft_path = v; }},
        {"--spec-draft-vocab", "N", "As for 'quern serve'.", [&](Text v) { sweep.base.engine.speculation.draft_vocabulary = parse_int(v); }},
        numeric_axis("--drafts", "Make exactly this many drafts in each round. Default: as many as pay.", sweep.drafts, 1,
                     [](Settings& s, int32_t n) { s.engine.speculation.least_drafts = s.engine.speculation.most_drafts = std::min(n, most_draft_tokens); }),
{"-o, --output", "md|csv|json|jsonl", "Default: md.", [&](Text v) { sweep.format = parse_choice(v, "md|csv|json|jsonl"); }},
        {"-oe, --output-err", "FORMAT", "A second report, on standard error.",
         [&](Text v) { sweep.error_format = parse_choice(v, "none|md|csv|json|jsonl"); }},
        {"--trace", "", "After each test, print every kernel's time and rate on standard error.", [&](Text) { sweep.method.trace = true; }},
        {"--no-warmup", "", "Time the first run too.", [&](Text) { sweep.method.warm_up = false; }},
        {"-v, --verbose, --progress", "", "Log details.", [](Text) { log::set_level(log::Level::debug); }},
        {"-fa, --flash-attn, -b, --batch-size, -mmp, --mmap, -lm, --load-mode, --prio, --poll, --delay", "X", "", [](Text) {}},
        {"-nkvo, --no-kv-offload, -C, --cpu-mask, --cpu-strict, --numa",
         "X", "", [](Text) { log::warning("flags that place the cache or the threads have no effect in Quern"); }},
    };
    // clang-format on
}

EngineSettings settings_for(const std::vector<bench::Test>& tests, EngineSettings settings) {
    int64_t context = 2;
    settings.slots = 1;
    settings.cache = {.checkpoints = 0, .host_bytes = 0};
    for (const bench::Test& test : tests) {
        context = std::max(context, test.context());
        settings.slots = std::max(settings.slots, test.streams);
        settings.logit_rows = std::max(settings.logit_rows, test.rows);
        if (test.depth > 0) settings.cache.checkpoints = 1;
    }
    if (context > most_tokens) fail("the tests need a context of {} tokens", context);
    settings.context = static_cast<int32_t>(context);
    return settings;
}

/// Engine::stats may lag behind the last request.
ExpertCacheCounts counted_experts(Engine& engine) {
    ExpertCacheCounts counts;
    engine.with_executor([&](Executor& executor) { counts = expert_cache_counts(executor.shards()); });
    return counts;
}

void log_hit_rate(const bench::Test& test, const ExpertCacheCounts& before, const ExpertCacheCounts& after) {
    const auto hits = static_cast<double>(after.hits - before.hits);
    const double needed = hits + static_cast<double>(after.misses - before.misses);
    if (needed > 0) log::info("{}: the GPU's cache had {:.1f}% of the experts", test.name(), 100 * hits / needed);
}

}  // namespace

int bench_command(Arguments arguments) {
    if (std::ranges::any_of(arguments, [](const std::string& word) { return word.starts_with("--lane"); }))
        return lane_command(arguments);
    Sweep sweep;
    parse_arguments(
        {"quern bench -m MODEL [FLAGS]",
         "Measures tokens per second, with llama-bench's flags and formats. Commas sweep a flag's values.\n"
         "Its -b and -fa are accepted and change nothing: -ub is the only batch size, and attention is always fused.\n"
         "'quern bench --lane short --help' describes the lanes, which time a coding agent's whole turn on any server.",
         flags_of(sweep)},
        arguments);
    const std::vector<bench::Test> tests = sweep.tests();
    std::vector<bench::Report> reports{{sweep.format, stdout}};
    if (sweep.error_format != "none") reports.emplace_back(sweep.error_format, stderr);
    for (Settings settings : sweep.settings()) {
        settings.engine = settings_for(tests, settings.engine);
        fit_tile_shapes(settings.engine);
        const ModelFile file = open_model(settings);
        bench::Result result{.model_path = file.path(), .settings = engine_settings(settings, file)};
        Engine engine(file, result.settings);
        result.model_type = fmt::format("{} {}", file.architecture(), file.quantisation_name());
        result.engine = engine.info();
        log::debug("loaded in {:.2f} s", result.engine.load_seconds);
        for (const bench::Test& test : tests) {
            result.test = test;
            const ExpertCacheCounts before = counted_experts(engine);
            result.measurement = bench::measure(engine, test, sweep.method);
            log_hit_rate(test, before, counted_experts(engine));
            for (bench::Report& report : reports) report.add(result);
            if (sweep.method.trace) fmt::print(stderr, "{}", bench::trace_table(result));
        }
    }
    for (bench::Report& report : reports) report.finish();
    return 0;
}

}  // namespace quern::cli
