#include "base/child_process.h"

#include <cstdio>
#include <thread>

#include "base/dynamic_library.h"

namespace quern {
namespace {

constexpr std::string_view job_flag = "--job";

}  // namespace

ChildProcess ChildProcess::of_this_program(std::vector<std::string> arguments, const std::string& secret) {
    arguments.insert(arguments.begin(), {executable_path(), std::string(job_flag)});
    return ChildProcess(arguments, true, secret);
}

void ChildProcess::follow_parent(std::vector<std::string>& arguments) {
    if (arguments.empty() || arguments[0] != job_flag) return;
    arguments.erase(arguments.begin());
    // The parent holds the other end of the input, and never writes to it.
    std::thread([] {
        await_input();
        std::_Exit(1);
    }).detach();
}

std::optional<std::string> ChildProcess::read_line(std::chrono::seconds patience) {
    while (unread_.find('\n') == std::string::npos) {
        const std::optional<std::string> bytes = read_some(patience);
        ended_ = bytes == "";
        if (!bytes || ended_) return std::nullopt;
        unread_ += *bytes;
    }
    std::string line = unread_.substr(0, unread_.find('\n'));
    unread_.erase(0, line.size() + 1);
    if (line.ends_with('\r')) line.pop_back();
    return line;
}

}  // namespace quern
