#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "app/model_host.h"
#include "base/json.h"

namespace quern::server {

/// Long work for the console. Each job is a command in a process of its own. Any thread may call any method.
class Jobs {
public:
    struct Order {
        std::string kind;
        std::string title;
        /// This program's, unless there is a `program`.
        std::vector<std::string> arguments;
        /// The model is unloaded meanwhile, and no other such job runs.
        bool needs_devices = false;
        std::string program;
        std::string secret;  ///< as ChildProcess takes it
    };

    explicit Jobs(ModelHost& host) : host_(host) {}
    ~Jobs();

    uint64_t start(Order order);
    void cancel(uint64_t number);
    /// The newest first. Only the job with this number has all its lines.
    Json describe(uint64_t number = 0) const;

private:
    struct Job {
        uint64_t number = 0;
        Order order;
        std::string_view state = "running";
        std::deque<std::string> lines;
        std::atomic<bool> cancelled = false;
        std::thread thread;
    };

    bool work(Job& job);

    ModelHost& host_;
    mutable std::mutex mutex_;
    std::list<Job> jobs_;
    uint64_t last_number_ = 0;
};

}  // namespace quern::server
