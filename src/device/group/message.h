#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "base/fail.h"

namespace quern::group {

/// Plain values one after the other. Both ends are the same program, on the same kind of processor.
class Message {
public:
    Message() = default;
    explicit Message(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}

    template <class... Values>
    static Message of(const Values&... values) {
        Message message;
        (message.put(values), ...);
        return message;
    }

    template <class Value>
    void put(const Value& value) {
        static_assert(std::is_trivially_copyable_v<Value>);
        std::memcpy(extend(sizeof value).data(), &value, sizeof value);
    }

    /// An array can only come last.
    template <class Value>
    void put(std::span<Value> values) {
        const auto bytes = std::as_bytes(values);
        bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
    }

    /// Room for a value, which keeps the next one aligned.
    std::span<std::byte> extend(size_t size) {
        const size_t first = bytes_.size();
        bytes_.resize(first + aligned(size));
        return std::span(bytes_).subspan(first, size);
    }

    std::span<const std::byte> take_bytes(size_t size) {
        if (aligned(size) > bytes_.size() - taken_) fail("a message between devices is cut short");
        taken_ += aligned(size);
        return std::span(bytes_).subspan(taken_ - aligned(size), size);
    }

    template <class Value>
    Value take() {
        return *reinterpret_cast<const Value*>(take_bytes(sizeof(Value)).data());
    }

    template <class Value = std::byte>
    std::span<const Value> rest() const {
        return {reinterpret_cast<const Value*>(bytes_.data() + taken_), (bytes_.size() - taken_) / sizeof(Value)};
    }

    std::vector<std::byte>& bytes() { return bytes_; }

private:
    static size_t aligned(size_t size) { return (size + 7) / 8 * 8; }

    std::vector<std::byte> bytes_;
    size_t taken_ = 0;
};

}  // namespace quern::group
