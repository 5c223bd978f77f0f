#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "device/group/message.h"
#include "device/operations.h"

namespace quern::group {

/// The address of the thread that gives the commands. Each device's worker has its index.
inline constexpr int32_t leader = op::max_parts;

/// Carries messages, in order between any two addresses. A failure anywhere ends every wait, now and later.
class Post {
public:
    /// For workers in other processes. It returns false if the address is in this one.
    std::function<bool(int32_t from, int32_t to, Message& message)> forward;

    void send(int32_t from, int32_t to, Message message);
    Message receive(int32_t from, int32_t to);

    /// The first reason stands.
    void break_off(const std::string& reason);

private:
    struct Box {
        std::mutex mutex;
        std::condition_variable changed;
        std::deque<Message> messages;
        std::atomic<size_t> count = 0;
    };

    Box boxes_[leader + 1][leader + 1];
    std::once_flag breaking_;
    std::atomic<bool> broken_ = false;
    std::string reason_;
};

}  // namespace quern::group
