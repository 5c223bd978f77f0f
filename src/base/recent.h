#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>

namespace quern {

/// The values that were used last, up to a total size. A search visits each. The newest always stays.
template <class Key, class Value>
class Recent {
public:
    explicit Recent(uint64_t most_bytes) : most_bytes_(most_bytes) {}

    /// Null if absent.
    std::shared_ptr<const Value> find(const Key& key) {
        const auto found = std::ranges::find(entries_, key, &Entry::key);
        if (found == entries_.end()) return nullptr;
        entries_.splice(entries_.begin(), entries_, found);
        return found->value;
    }

    std::shared_ptr<const Value> add(const Key& key, Value value, uint64_t bytes) {
        for (bytes_ += bytes; bytes_ > most_bytes_ && !entries_.empty(); entries_.pop_back())
            bytes_ -= entries_.back().bytes;
        entries_.push_front({key, std::make_shared<const Value>(std::move(value)), bytes});
        return entries_.front().value;
    }

private:
    struct Entry {
        Key key;
        std::shared_ptr<const Value> value;
        uint64_t bytes;
    };

    uint64_t most_bytes_;
    uint64_t bytes_ = 0;
    std::list<Entry> entries_;
};

}  // namespace quern
