#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "chat/chat_model.h"
#include "server/inspector.h"
#include "server/server.h"

namespace quern::server {

/// A loaded model, as its requests share it.
struct Service {
    Service(Launch own_launch, const ModelFile& file);

    Launch launch;
    const Settings& settings = launch.settings;
    ChatModel model;
    std::string model_path;
    std::string quantisation;
    Pooling pooling = Pooling::last;
    std::atomic<int32_t> generating = 0;
};

/// Holds the one loaded model. A change waits for the requests that use it. Any thread may call any method.
class Host {
public:
    Host(const Settings& settings, const Choices& given, Inspector& inspector);
    ~Host();

    /// The server's own flags, without their model, under these choices.
    Launch launch_of(const Choices& choices, const std::string& preset = {}) const;
    /// If it fails, no model is loaded, and `state` says why.
    void load(const Launch& launch);
    /// Unless it `wakes_later`, the model is forgotten.
    void unload(bool wakes_later = false);
    /// While a benchmark has the devices, nothing loads. Afterwards the next request wakes the model.
    void lend_devices(bool lent);

    /// For a request that names this model or preset. An HttpError if there is none.
    std::shared_ptr<Service> serving(const std::string& name);
    /// Null if none is loaded. It does not count as use.
    std::shared_ptr<Service> current() const;

    struct State {
        std::string_view phase;  ///< empty, loading, ready, asleep or lent
        std::string error;
    };
    State state() const;

private:
    void load_now(const Launch& launch);
    void unload_now(bool wakes_later);
    void watch_idleness();

    const Settings& settings_;
    const Choices& given_;
    Inspector& inspector_;
    /// Held throughout a change.
    std::mutex changing_;
    mutable std::mutex mutex_;
    std::condition_variable closing_;
    std::shared_ptr<Service> service_;
    std::optional<Launch> asleep_;
    bool loading_ = false;
    bool lent_ = false;
    bool closed_ = false;
    std::string error_;
    std::chrono::steady_clock::time_point last_use_;
    std::thread watcher_;
};

}  // namespace quern::server
