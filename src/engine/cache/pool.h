#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace quern {

/// Reference counts for the numbered places of one cache group: KV pages, or snapshots. The prefix cache holds some
/// references, and lends others to running sequences. Only what is not lent can be evicted.
class Pool {
public:
    Pool(int32_t first, int32_t count) : first_(first), references_(count), borrowers_(count) {
        // Low numbers go first and are reused first, so a CPU touches only the memory that it needs.
        for (int32_t i = count - 1; i >= 0; --i) free_.push_back(first + i);
    }

    int32_t size() const { return static_cast<int32_t>(references_.size()); }
    int32_t free() const { return static_cast<int32_t>(free_.size()); }
    int32_t lendable() const { return size() - lent_; }
    bool is_lent(int32_t place) const { return borrowers_[place - first_] > 0; }

    /// One must be free.
    int32_t take() {
        const int32_t place = free_.back();
        free_.pop_back();
        return share(place);
    }

    int32_t share(int32_t place) {
        ++references_[place - first_];
        return place;
    }

    void release(int32_t place) {
        if (--references_[place - first_] == 0) free_.push_back(place);
    }

    /// Turns a reference from `take` or `share` into a running sequence's.
    int32_t lend(int32_t place) {
        if (borrowers_[place - first_]++ == 0) ++lent_;
        return place;
    }

    void take_back(int32_t place) {
        if (--borrowers_[place - first_] == 0) --lent_;
        release(place);
    }

private:
    int32_t first_;
    std::vector<int32_t> references_;
    std::vector<int32_t> borrowers_;
    std::vector<int32_t> free_;
    int32_t lent_ = 0;
};

/// A place that is being filled. Unless it is kept, as when a transfer throws, it goes back to its pool.
class Reservation {
public:
    /// A negative place is none.
    Reservation(Pool& pool, int32_t place) : pool_(pool), place_(place) {}
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() {
        if (place_ >= 0) pool_.release(place_);
    }

    int32_t place() const { return place_; }
    int32_t keep() { return std::exchange(place_, -1); }

private:
    Pool& pool_;
    int32_t place_;
};

}  // namespace quern
