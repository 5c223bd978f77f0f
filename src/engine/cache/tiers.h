#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/disk_store.h"
#include "engine/cache/identity.h"
#include "engine/cache/pool.h"
#include "engine/cache/tree.h"
#include "engine/kv_store.h"

namespace quern {

/// Decides where the tree's pages and states are: on the device while there is room, then on the host, and on disk
/// as well once saved. It also lends pages to running sequences, which are never evicted.
class CacheTiers {
public:
    CacheTiers(KvStore& store, CacheTree& tree, const CacheSettings& settings, const CacheIdentity& identity);

    /// Pages that no running sequence uses.
    int32_t lendable() const;
    /// Whether lending the node's pages once more would leave as many lendable.
    bool is_lent(const CacheNode& node) const;
    /// One must be lendable.
    PageSet lend_new();
    /// Brings the node's pages to the device and lends them. Empty if they turn out to be lost.
    std::optional<PageSet> lend(CacheNode& node);
    void take_back(std::span<const PageSet> pages);

    uint64_t size_of(bool is_state) const { return is_state ? store_.snapshot_bytes() : store_.page_bytes(); }
    bool holds(CacheNode& node, bool is_state) const;
    /// Marks the node's page, or its state, and the pages before it as just used.
    void touch(CacheNode& node, bool with_state);
    /// Of a sequence's pages, the node takes those that it lacks.
    void keep_page(CacheNode& node, PageSet page);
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

    int32_t used_pages() const { return model_pages_.size() - model_pages_.free(); }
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
    /// The item's place in that pool, or -1.
    int32_t place_in(const Pool& pool, Item item) const;
    /// Evicts if it must.
    int32_t take(Pool& pool);
    void release_device(Item item);
    void demote(Item item);
    bool make_host_room(uint64_t bytes, uint64_t for_time);
    void release_host(Holding& holding);
    void load_disk_index();
    SharedBytes read_from_disk(const CacheNode& node, bool is_state);

    KvStore& store_;
    CacheTree& tree_;
    const CacheIdentity& identity_;
    Pool model_pages_;
    Pool drafter_pages_;
    Pool states_;
    uint64_t host_budget_;
    uint64_t host_bytes_ = 0;
    uint64_t clock_ = 0;
    std::unique_ptr<DiskStore> disk_;
};

/// Lent pages that no sequence has yet. Those still here at the end go back.
class PageLoan {
public:
    explicit PageLoan(CacheTiers& tiers) : tiers_(tiers) {}
    PageLoan(const PageLoan&) = delete;
    PageLoan& operator=(const PageLoan&) = delete;
    ~PageLoan() { tiers_.take_back(pages); }

    std::vector<PageSet> pages;

private:
    CacheTiers& tiers_;
};

}  // namespace quern
