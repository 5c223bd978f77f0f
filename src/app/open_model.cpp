#include "app/open_model.h"

#include "base/fail.h"
#include "base/log.h"
#include "doctor/hardware.h"
#include "doctor/verdict.h"
#include "engine/plan.h"

namespace quern {

ModelFile open_model(const Settings& settings) {
    const ModelSettings& model = settings.model;
    if (model.path.empty() && model.hub_name.empty()) fail("no model was named: give -m PATH or -hf OWNER/NAME");
    ModelSource source = model.path.empty() ? fetch_model(model.hub_name, model.hub) : ModelSource{model.path};
    if (!model.quantisation.empty()) source.quantisation = model.quantisation;
    source.threads = settings.engine.device_options.threads;
    source.maps = model.maps;
    ModelFile file = ModelFile::open(source);
    require_language_model(file);
    return file;
}

EngineSettings unchecked_engine_settings(const Settings& settings) {
    EngineSettings engine = settings.engine;
    if (engine.fit.gpu_layers == 0) engine.device = "CPU";
    if (!settings.model.draft_hub_name.empty()) {
        HubOptions hub = settings.model.hub;
        hub.file.clear();
        engine.speculation.draft_path = fetch_model(settings.model.draft_hub_name, hub).path;
    }
    return engine;
}

EngineSettings engine_settings(const Settings& settings, const ModelFile& file) {
    EngineSettings engine = unchecked_engine_settings(settings);
    const DeviceInfo device = find_device(engine.device);
    if (engine.device.empty() && (device.kind != DeviceKind::gpu || device.integrated)) {
        for (const doctor::UnusedGpu& gpu : doctor::unused_gpus(list_devices())) {
            log::warning("the {} GPU at {} is unused: {}", gpu.vendor, gpu.bus_address, gpu.fix);
        }
    }
    if (device.advice[0] != 0) log::warning("{}: {}", device.name, device.advice);
    engine.device = device.name;
    if (const std::chrono::seconds patience(settings.model.device_check_seconds);
        device.kind == DeviceKind::gpu && patience.count() > 0) {
        // A refusal should not wait for the check.
        if (!doctor::is_judged(device)) make_plan(file, engine, *open_device(device.name, engine.device_options));
        engine.device_options = doctor::checked_options(device, engine.device_options, patience);
    }
    return engine;
}

}  // namespace quern
