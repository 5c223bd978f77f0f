#include "server/jobs.h"

#include <nlohmann/json.hpp>

#include "base/child_process.h"
#include "server/http.h"

namespace quern::server {
namespace {

constexpr size_t kept_jobs = 20;
constexpr int most_running = 4;
constexpr size_t kept_lines = 2000;

}  // namespace

Jobs::~Jobs() {
    for (Job& job : jobs_) job.cancelled = true;
    for (Job& job : jobs_) job.thread.join();
}

bool Jobs::work(Job& job) {
    const auto add = [&](const std::string& line) {
        const std::lock_guard lock(mutex_);
        job.lines.push_back(line);
        if (job.lines.size() > kept_lines) job.lines.pop_front();
    };
    try {
        std::vector<std::string> arguments = job.order.arguments;
        if (!job.order.program.empty()) arguments.insert(arguments.begin(), job.order.program);
        ChildProcess process = job.order.program.empty() ? ChildProcess::of_this_program(arguments, job.order.secret)
                                                         : ChildProcess(arguments, true);
        while (!job.cancelled && !process.has_ended()) {
            if (const auto line = process.read_line(std::chrono::seconds(1))) add(*line);
        }
        return process.has_ended() && process.succeeded();
    } catch (const std::exception& error) {
        add(error.what());
        return false;
    }
}

uint64_t Jobs::start(Order order) {
    const std::lock_guard lock(mutex_);
    const auto runs = [](const Job& job) { return job.state == "running"; };
    if (std::ranges::count_if(jobs_, runs) >= most_running) throw HttpError(429, "too many jobs are running");
    for (const Job& other : jobs_) {
        if (runs(other) && (other.order.needs_devices || other.order.kind == "build") &&
            (order.needs_devices || order.kind == "build"))
            throw HttpError(409, "wait for '" + other.order.title + "', or cancel it");
    }
    if (jobs_.size() >= kept_jobs) {
        const auto oldest = std::prev(std::find_if_not(jobs_.rbegin(), jobs_.rend(), runs).base());
        oldest->thread.join();
        jobs_.erase(oldest);
    }
    Job& job = jobs_.emplace_front();
    job.number = ++last_number_;
    job.order = std::move(order);
    job.thread = std::thread([this, &job] {
        if (job.order.needs_devices) host_.lend_devices(true);
        const bool succeeded = work(job);
        if (job.order.needs_devices) host_.lend_devices(false);
        const std::lock_guard ending(mutex_);
        job.state = succeeded ? "done" : job.cancelled ? "cancelled" : "failed";
    });
    return job.number;
}

void Jobs::cancel(uint64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(jobs_, number, &Job::number);
    if (found == jobs_.end()) throw HttpError(404, "there is no such job");
    found->cancelled = true;
}

Json Jobs::describe(uint64_t number) const {
    const std::lock_guard lock(mutex_);
    Json all = Json::array();
    for (const Job& job : jobs_) {
        Json& described = all.emplace_back(Json{{"id", job.number},
                                                {"kind", job.order.kind},
                                                {"title", job.order.title},
                                                {"state", job.state},
                                                {"last_line", job.lines.empty() ? "" : job.lines.back()}});
        if (job.number == number) described["lines"] = job.lines;
    }
    return all;
}

}  // namespace quern::server
