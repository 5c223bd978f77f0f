#include "server/host.h"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "app/open_model.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/units.h"
#include "lab/history.h"
#include "lab/presets.h"
#include "server/http.h"

namespace quern::server {
namespace {

using Clock = std::chrono::steady_clock;

bool names_a_model(const std::string& key) {
    return key == "model" || key == "alias" || key == "mmproj" || key == "model-draft" || key == "quantize" ||
           key.starts_with("hf-");
}

/// A mistake in the file must not stop requests to the loaded model.
std::optional<Choices> find_preset(const std::string& name) {
    try {
        const lab::Presets presets = lab::Presets::read();
        if (presets.all().contains(name)) return presets.get(name);
    } catch (const Error& error) {
        log::debug("{}", error.what());
    }
    return std::nullopt;
}

void note_recent_shape(const Choices& choices, const std::string& shape) {
    try {
        if (!shape.empty()) lab::History().set_note("recent", lab::Presets::name_for(choices), shape);
    } catch (const std::exception& error) {
        log::debug("the shape of recent requests was not noted: {}", error.what());
    }
}

}  // namespace

Service::Service(Launch own_launch, const ModelFile& file)
    : launch(std::move(own_launch)),
      model(file, engine_settings(settings, file), settings.chat),
      model_path(file.path()),
      quantisation(file.quantisation_name()) {
    std::string& alias = launch.settings.model.alias;
    if (alias.empty()) alias = settings.model.hub_name;
    if (alias.empty()) alias = std::filesystem::absolute(file.path()).lexically_normal().filename().string();
    const bool pools_mean = file.metadata().find_integer(fmt::format("{}.pooling_type", file.architecture())) == 1;
    pooling = settings.server.pooling.value_or(pools_mean ? Pooling::mean : Pooling::last);
    const EngineInfo& info = model.engine().info();
    if (!launch.preset.empty()) log::info("with the preset '{}': {}", launch.preset, command_line(launch.choices));
    for (const std::string& choice : info.choices) log::info("{}", choice);
    log::info("loaded {} on {} ({}) in {:.1f} s: {} tokens of context, {} slots, {}, speculation {}", alias,
              info.devices, info.device.description, info.load_seconds, info.context, info.slots,
              format_bytes(info.device_bytes), info.speculation);
}

Host::Host(const Settings& settings, const Choices& given, Inspector& inspector)
    : settings_(settings), given_(given), inspector_(inspector) {
    if (settings.server.idle_seconds > 0) watcher_ = std::thread([this] { watch_idleness(); });
}

Host::~Host() {
    {
        const std::lock_guard lock(mutex_);
        closed_ = true;
    }
    closing_.notify_all();
    if (watcher_.joinable()) watcher_.join();
    unload();
}

Launch Host::launch_of(const Choices& choices, const std::string& preset) const {
    Launch launch{{.server = settings_.server}, choices, preset};
    launch.settings.engine.cache.disk_folder = settings_.engine.cache.disk_folder;
    launch.settings.model.hub.token = settings_.model.hub.token;
    for (const auto& entry : given_) {
        if (!names_a_model(entry.first)) launch.choices.insert(entry);
    }
    apply_choices(launch.choices, launch.settings);
    return launch;
}

void Host::unload_now(bool wakes_later) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Service> old = std::exchange(service_, nullptr);
    if (!wakes_later) asleep_.reset();
    if (wakes_later && old) asleep_ = old->launch;
    lock.unlock();
    if (!old) return;
    while (old.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    note_recent_shape(old->launch.choices, inspector_.take_median_shape());
    log::info("unloading {}", old->settings.model.alias);
}

void Host::load_now(const Launch& launch) {
    std::unique_lock lock(mutex_);
    if (lent_) throw HttpError(503, "a benchmark is using the devices");
    loading_ = true;
    lock.unlock();
    std::shared_ptr<Service> loaded;
    std::string error;
    try {
        // A wrong name should not cost the model that is loaded.
        const ModelFile file = open_model(launch.settings);
        unload_now(false);
        loaded = std::make_shared<Service>(launch, file);
    } catch (const std::exception& failure) {
        error = failure.what();
    }
    lock.lock();
    loading_ = false;
    error_ = error;
    last_use_ = Clock::now();
    if (!loaded) throw Error(error);
    service_ = std::move(loaded);
}

void Host::load(const Launch& launch) {
    const std::lock_guard change(changing_);
    load_now(launch);
}

void Host::unload(bool wakes_later) {
    const std::lock_guard change(changing_);
    unload_now(wakes_later);
}

void Host::lend_devices(bool lent) {
    const std::lock_guard change(changing_);
    if (lent) unload_now(true);
    const std::lock_guard lock(mutex_);
    lent_ = lent;
}

std::shared_ptr<Service> Host::current() const {
    const std::lock_guard lock(mutex_);
    return service_;
}

std::shared_ptr<Service> Host::serving(const std::string& name) {
    const auto suits = [&](const std::shared_ptr<Service>& own) {
        return own && (name == own->launch.preset || name == own->settings.model.alias);
    };
    const std::optional<Choices> preset = name.empty() || suits(current()) ? std::nullopt : find_preset(name);
    std::unique_lock lock(mutex_);
    last_use_ = Clock::now();
    if (!preset && service_) return service_;
    if (!preset && !asleep_)
        throw HttpError(503, loading_ ? "Loading model"
                                      : "no model is loaded; load one in the console, or name a preset as the model");
    lock.unlock();
    const std::lock_guard change(changing_);
    const std::optional<Launch> before = current() ? current()->launch : asleep_;
    try {
        if (preset && !suits(current())) load_now(launch_of(*preset, name));
        if (!current() && asleep_) load_now(Launch(*asleep_));
    } catch (const Error& error) {
        // The cause may pass, and other clients still want their model.
        lock.lock();
        if (!service_) asleep_ = before;
        throw HttpError(503, error.what());
    }
    if (auto own = current()) return own;
    throw HttpError(503, "the model was unloaded");
}

Host::State Host::state() const {
    const std::lock_guard lock(mutex_);
    return {lent_ ? "lent" : loading_ ? "loading" : service_ ? "ready" : asleep_ ? "asleep" : "empty", error_};
}

void Host::watch_idleness() {
    std::unique_lock lock(mutex_);
    while (!closing_.wait_for(lock, std::chrono::milliseconds(250), [&] { return closed_; })) {
        if (!service_ || service_->generating > 0) last_use_ = Clock::now();
        if (Clock::now() - last_use_ < std::chrono::seconds(settings_.server.idle_seconds)) continue;
        lock.unlock();
        unload(true);
        lock.lock();
    }
}

}  // namespace quern::server
