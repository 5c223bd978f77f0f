#include "app/model_host.h"

#include <filesystem>

#include "app/open_model.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/units.h"

namespace quern {
namespace {

using Clock = std::chrono::steady_clock;

bool names_a_model(const std::string& key) {
    return key == "model" || key == "alias" || key == "mmproj" || key == "model-draft" || key == "quantize" ||
           key.starts_with("hf-");
}

}  // namespace

LoadedModel::LoadedModel(ModelSetup given_setup, const ModelFile& file)
    : setup(std::move(given_setup)),
      model(file, engine_settings(settings, file), settings.chat),
      model_path(file.path()),
      quantisation(file.quantisation_name()) {
    std::string& alias = setup.settings.model.alias;
    if (alias.empty()) alias = settings.model.hub_name;
    if (alias.empty()) alias = std::filesystem::absolute(file.path()).lexically_normal().filename().string();
    const bool pools_mean = file.metadata().find_integer(fmt::format("{}.pooling_type", file.architecture())) == 1;
    pooling = settings.server.pooling.value_or(pools_mean ? Pooling::mean : Pooling::last);
    const EngineInfo& info = model.engine().info();
    if (!setup.preset.empty()) log::info("with the preset '{}': {}", setup.preset, command_line(setup.flag_values));
    for (const std::string& choice : info.choices) log::info("{}", choice);
    log::info("loaded {} on {} ({}) in {:.1f} s: {} tokens of context, {} slots, {}, speculation {}", alias,
              info.devices, info.device.description, info.load_seconds, info.context, info.slots,
              format_bytes(info.device_bytes), info.speculation);
}

ModelHost::ModelHost(const Settings& settings, const FlagValues& given, Hooks hooks)
    : settings_(settings), given_(given), hooks_(std::move(hooks)) {
    if (settings.server.idle_seconds > 0) watcher_ = std::thread([this] { watch_idleness(); });
}

ModelHost::~ModelHost() {
    {
        const std::lock_guard lock(mutex_);
        closed_ = true;
    }
    closing_.notify_all();
    if (watcher_.joinable()) watcher_.join();
    unload();
}

ModelSetup ModelHost::setup_of(const FlagValues& flag_values, const std::string& preset) const {
    ModelSetup setup{{.server = settings_.server}, flag_values, preset};
    setup.settings.engine.cache.disk_folder = settings_.engine.cache.disk_folder;
    setup.settings.model.hub.token = settings_.model.hub.token;
    for (const auto& entry : given_) {
        if (!names_a_model(entry.first)) setup.flag_values.insert(entry);
    }
    apply_flag_values(setup.flag_values, setup.settings);
    return setup;
}

void ModelHost::unload_now(bool wakes_later) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<LoadedModel> old = std::exchange(loaded_, nullptr);
    if (!wakes_later) asleep_.reset();
    if (wakes_later && old) asleep_ = old->setup;
    lock.unlock();
    if (!old) return;
    while (old.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    hooks_.before_unloading(old->setup);
    log::info("unloading {}", old->settings.model.alias);
}

void ModelHost::load_now(const ModelSetup& setup) {
    std::unique_lock lock(mutex_);
    if (lent_) throw ModelUnavailable("a benchmark is using the devices");
    loading_ = true;
    lock.unlock();
    std::shared_ptr<LoadedModel> loaded;
    std::string error;
    try {
        // A wrong name should not cost the model that is loaded.
        const ModelFile file = open_model(setup.settings);
        unload_now(false);
        loaded = std::make_shared<LoadedModel>(setup, file);
    } catch (const std::exception& failure) {
        error = failure.what();
    }
    lock.lock();
    loading_ = false;
    error_ = error;
    last_use_ = Clock::now();
    if (!loaded) throw Error(error);
    loaded_ = std::move(loaded);
}

void ModelHost::load(const ModelSetup& setup) {
    const std::lock_guard change(changing_);
    load_now(setup);
}

void ModelHost::unload(bool wakes_later) {
    const std::lock_guard change(changing_);
    unload_now(wakes_later);
}

void ModelHost::lend_devices(bool lent) {
    const std::lock_guard change(changing_);
    if (lent) unload_now(true);
    const std::lock_guard lock(mutex_);
    lent_ = lent;
}

std::shared_ptr<LoadedModel> ModelHost::current() const {
    const std::lock_guard lock(mutex_);
    return loaded_;
}

std::shared_ptr<LoadedModel> ModelHost::serving(const std::string& name) {
    const auto suits = [&](const std::shared_ptr<LoadedModel>& loaded) {
        return loaded && (name == loaded->setup.preset || name == loaded->settings.model.alias);
    };
    const std::optional<FlagValues> preset = name.empty() || suits(current()) ? std::nullopt : hooks_.find_preset(name);
    std::unique_lock lock(mutex_);
    last_use_ = Clock::now();
    if (!preset && loaded_) return loaded_;
    if (!preset && !asleep_)
        throw ModelUnavailable(loading_ ? "Loading model"
                                        : "no model is loaded; load one in the console, or name a preset as the model");
    lock.unlock();
    const std::lock_guard change(changing_);
    const std::optional<ModelSetup> before = current() ? current()->setup : asleep_;
    try {
        if (preset && !suits(current())) load_now(setup_of(*preset, name));
        if (!current() && asleep_) load_now(ModelSetup(*asleep_));
    } catch (const Error& error) {
        // The cause may pass, and other clients still want their model.
        lock.lock();
        if (!loaded_) asleep_ = before;
        throw ModelUnavailable(error.what());
    }
    if (auto loaded = current()) return loaded;
    throw ModelUnavailable("the model was unloaded");
}

ModelHost::State ModelHost::state() const {
    const std::lock_guard lock(mutex_);
    return {lent_ ? "lent" : loading_ ? "loading" : loaded_ ? "ready" : asleep_ ? "asleep" : "empty", error_};
}

void ModelHost::watch_idleness() {
    std::unique_lock lock(mutex_);
    while (!closing_.wait_for(lock, std::chrono::milliseconds(250), [&] { return closed_; })) {
        if (!loaded_ || loaded_->generating > 0) last_use_ = Clock::now();
        if (Clock::now() - last_use_ < std::chrono::seconds(settings_.server.idle_seconds)) continue;
        lock.unlock();
        unload(true);
        lock.lock();
    }
}

}  // namespace quern
