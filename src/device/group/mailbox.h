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

/// A queue of messages for each pair of addresses. After a failure anywhere, every send and receive throws, including
/// those that are already waiting.
class Mailbox {
public:
    /// Sends a message to another MPI rank. It returns false if the receiver is in this process.
    std::function<bool(int32_t from, int32_t to, Message& message)> forward;

    void send(int32_t from, int32_t to, Message message);
    Message receive(int32_t from, int32_t to);

    /// Fails the whole group. If it is called again, the first reason is kept.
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
