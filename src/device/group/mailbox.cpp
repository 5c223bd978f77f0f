#include "device/group/mailbox.h"

#include <chrono>
#include <thread>

namespace quern::group {

void Mailbox::send(int32_t from, int32_t to, Message message) {
    if (broken_) throw Error(reason_);
    if (forward && forward(from, to, message)) return;
    Box& box = boxes_[from][to];
    {
        const std::lock_guard lock(box.mutex);
        box.messages.push_back(std::move(message));
        ++box.count;
    }
    box.changed.notify_one();
}

Message Mailbox::receive(int32_t from, int32_t to) {
    Box& box = boxes_[from][to];
    // Within a step the next message is microseconds away, and waking a thread takes longer.
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (box.count == 0 && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    std::unique_lock lock(box.mutex);
    box.changed.wait(lock, [&] { return broken_ || !box.messages.empty(); });
    if (broken_) throw Error(reason_);
    Message message = std::move(box.messages.front());
    box.messages.pop_front();
    --box.count;
    return message;
}

void Mailbox::break_off(const std::string& reason) {
    std::call_once(breaking_, [&] {
        reason_ = reason;
        broken_ = true;
    });
    for (auto& row : boxes_) {
        for (Box& box : row) {
            const std::lock_guard lock(box.mutex);
            box.changed.notify_all();
        }
    }
}

}  // namespace quern::group
