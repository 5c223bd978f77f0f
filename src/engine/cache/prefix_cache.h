#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/cache/tiers.h"
#include "engine/events.h"

namespace quern {

/// Where a sequence starts.
struct Resumption {
    std::vector<PageSet> pages;  ///< lent, enough for all its tokens
    int32_t computed = 0;        ///< tokens that need no prefill
    int32_t divergence = 0;      ///< where it parts from a cached sequence, or 0
    std::optional<CacheMiss> miss;
};

/// Remembers sequences as pages, plus snapshots of the cache groups that cannot be rewound.
class PrefixCache {
public:
    PrefixCache(KvStore& kv_store, const CacheSettings& settings, const CacheIdentity& identity);

    bool enabled() const { return checkpoints_ > 0; }
    /// Whether a sequence can only resume where a snapshot was taken.
    bool needs_snapshots() const { return kv_store_.snapshot_bytes() > 0; }
    CacheTiers& tiers() { return tiers_; }

    /// Restores up to `limit` of the tokens into `slot`. Empty, with nothing changed, unless there are pages for all of
    /// them and `spare_pages` more.
    std::optional<Resumption> resume(std::span<const int32_t> tokens, int32_t limit, int32_t slot, int32_t spare_pages);
    /// Remembers that `slot` and `pages` hold exactly these tokens now.
    void store(std::span<const int32_t> tokens, std::span<const PageSet> pages, int32_t slot, SnapshotKind kind);
    void forget(std::span<const int32_t> tokens);

    /// Whether anything waits to go to disk.
    bool has_unsaved() const { return !unsaved_.empty(); }
    /// Starts writing one page or state, unless the disk is behind. Returns whether it could go on.
    bool save_next();
    void abandon_unsaved() {
        unsaved_.clear();
        saving_.clear();
    }

    /// The node at which the most of these tokens could resume, or null.
    CacheNode* resumable_end(std::span<const int32_t> tokens);
    CacheTree& tree() { return tree_; }
    const CacheIdentity& identity() const { return identity_; }

private:
    /// A place to resume from: the first `position` tokens, the last of which are in `node`.
    struct Start {
        CacheNode* node = nullptr;
        int32_t position = 0;
    };

    Start best_start(std::span<const int32_t> tokens, const CachePath& path, int32_t limit);
    std::optional<CacheMiss> explain(const CachePath& path, int32_t position, int32_t limit);
    bool restore(const Start& start, int32_t slot, std::vector<PageSet>& pages);
    void thin(const CachePath& path);
    void queue_for_disk(CacheNode& node, const CachePath& path);
    void prune();

    KvStore& kv_store_;
    int32_t checkpoints_;
    CacheIdentity identity_;
    CacheTree tree_;
    CacheTiers tiers_;
    std::deque<CacheNode*> unsaved_;
    /// What is left to write of unsaved_.front(), last first.
    std::vector<CacheNode*> saving_;
    size_t prune_at_;
};

/// The nodes from the root's child down to `node`.
std::vector<CacheNode*> chain_to(CacheNode* node);

}  // namespace quern
