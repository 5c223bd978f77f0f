#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace quern {

/// Another program, whose standard output is read line by line. It is ended with this object.
class ChildProcess {
public:
    /// The first argument is the program's path.
    explicit ChildProcess(const std::vector<std::string>& arguments);
    ChildProcess(const ChildProcess&) = delete;
    ChildProcess& operator=(const ChildProcess&) = delete;
    ~ChildProcess();

    /// Nothing if it has ended, or stays silent for that long.
    std::optional<std::string> read_line(std::chrono::seconds patience);
    bool has_ended() const { return ended_; }

private:
    int id_ = 0;
    int output_ = -1;
    bool ended_ = false;
    std::string unread_;
};

}  // namespace quern
