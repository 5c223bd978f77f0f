#include "app/open_model.h"

#include "app/drafter_search.h"
#include "app/tensor_overrides.h"
#include "base/fail.h"
#include "base/log.h"
#include "device/group/cluster.h"
#include "device/loader.h"
#include "doctor/hardware.h"
#include "doctor/verdict.h"
#include "engine/plan.h"
#include "formats/projector.h"
#include "models/model.h"

namespace quern {
namespace {

bool holds_everything(const EngineSettings& engine, const ModelFile& file) {
    try {
        const Plan plan = make_plan(file, engine);
        const int64_t trained = file.metadata().integer(fmt::format("{}.context_length", file.architecture()));
        return !plan.placement.offloads() && plan.capacity.context >= (engine.context > 0 ? engine.context : trained) &&
               plan.drafting.kind == drafting_choices(file, engine.speculation).front().kind &&
               plan.projector.has_value() != engine.vision.path.empty();
    } catch (const Error&) {
        return false;
    }
}

void refuse_scaled_rope(const ModelFile& file) {
    const std::string prefix = fmt::format("{}.rope.scaling.", file.architecture());
    if (file.metadata().find_text(prefix + "type") != "none" &&
        file.metadata().find_number(prefix + "factor").value_or(1) != 1)
        fail("--rope-scaling none: {} scales its RoPE, and Quern cannot turn that off", file.path());
}

/// The ranks on one machine take its cards in turn.
DeviceInfo device_of_rank(std::string_view name) {
    std::vector<DeviceInfo> cards = name.empty() ? list_cards() : std::vector<DeviceInfo>{};
    std::ranges::sort(cards, {}, [](const DeviceInfo& card) { return std::string_view(card.name); });
    return cards.empty() ? find_device(name) : cards[cluster::local_rank() % cards.size()];
}

}  // namespace

ModelFile open_any_model(const Settings& settings) {
    const ModelSettings& model = settings.model;
    if (model.path.empty() && model.hub_name.empty()) fail("no model was named: give -m PATH or -hf OWNER/NAME");
    HubOptions hub = model.hub;
    hub.with_projector = model.finds_projector && settings.engine.vision.path.empty();
    hub.drafters = drafters_to_download(settings);
    ModelSource source = model.path.empty() ? fetch_model(model.hub_name, hub) : ModelSource{model.path};
    if (!model.quantisation.empty()) source.quantisation = model.quantisation;
    source.threads = settings.engine.device_options.threads;
    source.maps = model.maps;
    ModelFile file = ModelFile::open(source);
    require_language_model(file);
    if (model.forbids_rope_scaling) refuse_scaled_rope(file);
    return file;
}

ModelFile open_model(const Settings& settings) {
    ModelFile file = open_any_model(settings);
    require_known_architecture(file);
    return file;
}

EngineSettings unchecked_engine_settings(const Settings& settings, const ModelFile& file) {
    refuse_drafter_as_model(file);
    EngineSettings engine = settings.engine;
    engine.speculation.maps = engine.vision.maps = settings.model.maps;
    if (!engine.vision.path.empty()) engine.vision.required = true;
    if (engine.vision.path.empty() && settings.model.finds_projector) engine.vision.path = find_projector(file);
    if (engine.fit.gpu_layers == 0) engine.device = "CPU";
    apply_tensor_overrides(settings.model.tensor_overrides, file, engine);
    engine.speculation = usable_speculation(engine.speculation, settings.model, file);
    return engine;
}

std::string choose_devices(const EngineSettings& engine, const ModelFile& file) {
    if (!engine.device.empty() || cluster::size() > 1) return engine.device;
    std::vector<DeviceInfo> cards = list_cards();
    const SplitSettings& split = engine.split;
    const bool asked = split.mode != SplitSettings::Mode::automatic || !split.shares.empty() || split.main_index ||
                       !split.main_name.empty();
    // Flags count the cards in the order of their numbers.
    if (asked || engine.fit.margins.size() > 1)
        std::ranges::sort(cards, {}, [](const DeviceInfo& card) { return std::string_view(card.name); });
    EngineSettings tried = engine;
    for (size_t i = 0; i < std::min<size_t>(cards.size(), max_devices); ++i) {
        if (i > 0 && !asked && holds_everything(tried, file)) break;
        tried.device += fmt::format("{}{}", i > 0 ? "," : "", cards[i].name);
    }
    return tried.device;
}

EngineSettings engine_settings(const Settings& settings, const ModelFile& file) {
    EngineSettings engine = unchecked_engine_settings(settings, file);
    engine.device = choose_devices(engine, file);
    if (engine.device.empty() && cluster::size() == 1) {
        for (const doctor::UnusedGpu& gpu : doctor::unused_gpus(list_devices())) {
            log::warning("the {} GPU at {} is unused: {}", gpu.vendor, gpu.bus_address, gpu.fix);
        }
    }
    Lineup lineup(engine);
    if (cluster::size() > 1) {
        // The other ranks see to their own.
        lineup.devices.resize(1);
        lineup.devices[0].name = device_of_rank(lineup.devices[0].name).name;
        if (engine.device.empty()) engine.device = lineup.devices[0].name + std::string(cluster::size(), ',');
    }
    const std::chrono::seconds patience(settings.model.device_check_seconds);
    bool planned = false;
    for (const NamedDevice& own : lineup.devices) {
        const DeviceInfo device = find_device(own.name);
        if (device.advice[0] != 0) log::warning("{}: {}", device.name, device.advice);
        if (device.kind != DeviceKind::gpu || patience.count() == 0 || engine.split.options.contains(device.name))
            continue;
        // A refusal should not wait for the check.
        if (!doctor::is_judged(device) && !std::exchange(planned, true)) make_plan(file, engine);
        engine.split.options[device.name] = doctor::checked_options(device, engine.device_options, patience);
    }
    return engine;
}

void serve_first_rank() {
    group::work(*cluster::post(), cluster::rank(), [](std::string_view name, const DeviceOptions& options) {
        const DeviceInfo device = device_of_rank(name);
        const std::chrono::seconds patience(ModelSettings{}.device_check_seconds);
        return open_device(
            device.name, device.kind == DeviceKind::gpu ? doctor::checked_options(device, options, patience) : options);
    });
}

}  // namespace quern
