#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/cache/disk_store.h"
#include "engine/cache/identity.h"
#include "engine/cache/tree.h"
#include "engine/pool.h"
#include "engine/runner.h"

namespace quern {

/// Decides where the tree's pages and states are: on the device while there is room, then on the host, and on disk
/// as well once saved. It also lends pages to running sequences, which are never evicted.
class CacheTiers {
public:
    CacheTiers(Runner& runner, CacheTree& tree, const CacheSettings& settings, const CacheIdentity& identity);

    /// Pages that no running sequence uses.
    int32_t lendable() const { return pages_.size() - lent_; }
    bool is_lent(int32_t page) const { return borrowers_[page] > 0; }
    /// One must be lendable.
    int32_t lend_new();
    /// Brings the node's page to the device and lends it. -1 if it turns out to be lost.
    int32_t lend(CacheNode& node);
    void take_back(std::span<const int32_t> pages);

    bool holds(CacheNode& node, bool is_state) const;
    /// Marks the node's page, or its state, and the pages before it as just used.
    void touch(CacheNode& node, bool with_state);
    void keep_page(CacheNode& node, int32_t page);
    void keep_state(CacheNode& node, int32_t slot);
    /// Keeps a copy of `bytes` on the device.
    void adopt(CacheNode& node, bool is_state, std::span<const std::byte> bytes);
    /// False if the state turns out to be lost.
    bool restore_state(CacheNode& node, int32_t slot);
    /// From whichever tier has it; null if none does.
    SharedBytes fetch(CacheNode& node, bool is_state);
    /// From every tier.
    void drop(CacheNode& node, bool is_state);

    /// Null if that tier is off.
    DiskStore* disk() const { return disk_.get(); }
    /// Starts writing it unless it is on disk or lost. Returns whether it did.
    bool save(CacheNode& node, bool is_state);

    int32_t used_pages() const { return pages_.size() - pages_.free(); }
    int32_t device_snapshots() const { return states_.size() - states_.free(); }
    uint64_t host_bytes() const { return host_bytes_; }

private:
    struct Item {
        CacheNode* node;
        bool is_state;

        Holding& holding() const { return node->holding(is_state); }
    };

    /// Least recently used first, and the deepest first among equals, so that a sequence loses its end first.
    template <class Predicate>
    std::vector<Item> by_age(Predicate wanted);
    uint64_t size_of(bool is_state) const { return is_state ? runner_.state_bytes() : runner_.page_bytes(); }
    int32_t take(bool is_state);
    int32_t borrow(int32_t page);
    void demote(Item item);
    bool make_host_room(uint64_t bytes, uint64_t for_time);
    void release_host(Holding& holding);
    void load_disk_index();
    SharedBytes read_from_disk(const CacheNode& node, bool is_state);

    Runner& runner_;
    CacheTree& tree_;
    const CacheIdentity& identity_;
    Pool pages_;
    Pool states_;
    std::vector<int32_t> borrowers_;
    int32_t lent_ = 0;
    uint64_t host_budget_;
    uint64_t host_bytes_ = 0;
    uint64_t clock_ = 0;
    std::unique_ptr<DiskStore> disk_;
};

}  // namespace quern
