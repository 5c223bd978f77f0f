#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "app/flag_values.h"
#include "base/error.h"
#include "chat/chat_model.h"

namespace quern {

/// A model with its settings, and where those came from.
struct ModelSetup {
    Settings settings;
    FlagValues flag_values;
    std::string preset;
};

/// No model can answer now, though one may later.
class ModelUnavailable : public Error {
public:
    using Error::Error;
};

/// A loaded model, as its requests share it.
struct LoadedModel {
    LoadedModel(ModelSetup given_setup, const ModelFile& file);

    ModelSetup setup;
    const Settings& settings = setup.settings;
    ChatModel model;
    std::string model_path;
    std::string quantisation;
    Pooling pooling = Pooling::last;
    std::atomic<int32_t> generating = 0;
};

/// Holds the one loaded model. A change waits for the requests that use it. Any thread may call any method.
class ModelHost {
public:
    struct Hooks {
        /// The preset of that name, if there is one.
        std::function<std::optional<FlagValues>(const std::string& name)> find_preset;
        /// Called once a model's last request has ended.
        std::function<void(const ModelSetup&)> before_unloading;
    };

    ModelHost(const Settings& settings, const FlagValues& given, Hooks hooks);
    ~ModelHost();

    /// The program's own flags, without their model, under these values.
    ModelSetup setup_of(const FlagValues& flag_values, const std::string& preset = {}) const;
    /// If it fails, no model is loaded, and `state` says why.
    void load(const ModelSetup& setup);
    /// Unless it `wakes_later`, the model is forgotten.
    void unload(bool wakes_later = false);
    /// While a benchmark has the devices, nothing loads. Afterwards the next request wakes the model.
    void lend_devices(bool lent);

    /// For a request that names this model or preset. Throws ModelUnavailable if there is none.
    std::shared_ptr<LoadedModel> serving(const std::string& name);
    /// Null if none is loaded. It does not count as use.
    std::shared_ptr<LoadedModel> current() const;

    struct State {
        std::string_view phase;  ///< empty, loading, ready, asleep or lent
        std::string error;
    };
    State state() const;

private:
    void load_now(const ModelSetup& setup);
    void unload_now(bool wakes_later);
    void watch_idleness();

    const Settings& settings_;
    const FlagValues& given_;
    Hooks hooks_;
    /// Held throughout a change.
    std::mutex changing_;
    mutable std::mutex mutex_;
    std::condition_variable closing_;
    std::shared_ptr<LoadedModel> loaded_;
    std::optional<ModelSetup> asleep_;
    bool loading_ = false;
    bool lent_ = false;
    bool closed_ = false;
    std::string error_;
    std::chrono::steady_clock::time_point last_use_;
    std::thread watcher_;
};

}  // namespace quern
