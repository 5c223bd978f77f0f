#include "engine/cache/prefix_cache.h"

#include <algorithm>

namespace quern {
namespace {

constexpr size_t nodes_between_prunings = 8192;
/// Reading this little again is quicker than loading a snapshot from disk.
constexpr int32_t least_saved_tokens = 256;
/// Sharing less than this is chance: the template's first tokens, say.
constexpr int32_t least_related_tokens = 8;

}  // namespace

std::vector<CacheNode*> chain_to(CacheNode* node) {
    std::vector<CacheNode*> chain;
    for (; node != nullptr && node->parent != nullptr; node = node->parent) chain.push_back(node);
    std::reverse(chain.begin(), chain.end());
    return chain;
}

PrefixCache::PrefixCache(KvStore& kv_store, const CacheSettings& settings, const CacheIdentity& identity)
    : kv_store_(kv_store),
      checkpoints_(settings.checkpoints),
      identity_(identity),
      tree_(identity.current()),
      tiers_(kv_store, tree_, settings, identity_),
      prune_at_(tree_.nodes().size() + nodes_between_prunings) {}

PrefixCache::Start PrefixCache::best_start(std::span<const int32_t> tokens, const CachePath& path, int32_t limit) {
    Start best;
    CacheNode* last_full = &tree_.root();
    for (CacheNode* node : path.nodes) {
        if (node->end > limit) break;
        if (!tiers_.holds(*node, false)) {
            if (node->full()) break;
            continue;
        }
        if (node->full()) last_full = node;
        if (!needs_snapshots() || tiers_.holds(*node, true)) best = {node, node->end};
    }
    if (needs_snapshots()) return best;
    // Attention alone can go on from the middle of any page.
    for (CacheNode* node : last_full->children) {
        const int32_t position =
            last_full->end + common_prefix(node->tokens, tokens.first(limit).subspan(last_full->end));
        if (position > best.position && tiers_.holds(*node, false)) best = {node, position};
    }
    return best;
}

CacheNode* PrefixCache::resumable_end(std::span<const int32_t> tokens) {
    return best_start(tokens, tree_.find(tokens), static_cast<int32_t>(tokens.size())).node;
}

std::optional<CacheMiss> PrefixCache::explain(const CachePath& path, int32_t position, int32_t limit) {
    using enum CacheMiss::Reason;
    if (position == 0 && path.shared < least_related_tokens) return CacheMiss{cold, 0};
    bool extends_an_end = false;
    bool has_start_of_reply = false;
    for (CacheNode* node : path.nodes) {
        if (node->end == position) {
            extends_an_end = node->kind == SnapshotKind::end && position == path.shared;
            has_start_of_reply = node->kind == SnapshotKind::reply;
        }
        if (node->end <= position || node->end > limit) continue;
        const bool lost_state = node->state_evicted && !tiers_.holds(*node, true);
        if (lost_state || (node->full() && !tiers_.holds(*node, false))) return CacheMiss{evicted, position};
    }
    if (path.diverges && !extends_an_end) return CacheMiss{changed, path.shared};
    // A repeated prompt reads its last few tokens again, for their logits.
    const bool repeated = has_start_of_reply && path.shared >= limit && limit - position < least_related_tokens;
    if (position < std::min(path.shared, limit) && !repeated) return CacheMiss{no_snapshot, position};
    return std::nullopt;
}

bool PrefixCache::restore(const Start& start, int32_t slot, std::vector<PageSet>& pages) {
    if (start.node == nullptr) return true;
    tiers_.touch(*start.node, true);
    if (needs_snapshots() && !tiers_.restore_state(*start.node, slot)) return false;
    for (CacheNode* node : chain_to(start.node)) {
        const std::optional<PageSet> page = tiers_.lend(*node);
        if (!page) return false;
        pages.push_back(*page);
    }
    if (start.position % page_tokens != 0) {
        // The sequence goes on filling its last page, so it needs a copy of its own.
        const PageSet shared = pages.back();
        pages.push_back(tiers_.lend_new());
        kv_store_.copy_page(pages.back(), shared);
        pages.erase(pages.end() - 2);
        tiers_.take_back({&shared, 1});
    }
    return true;
}

std::optional<Resumption> PrefixCache::resume(std::span<const int32_t> tokens, int32_t limit, int32_t slot,
                                              int32_t spare_pages) {
    const auto page_count = static_cast<int32_t>(ceil_div(tokens.size(), page_tokens));
    const CachePath path = tree_.find(tokens);
    for (;;) {
        const Start start = best_start(tokens, path, limit);
        int32_t needed = page_count + spare_pages + (start.position % page_tokens != 0 ? 1 : 0);
        for (const CacheNode* node : chain_to(start.node)) {
            if (tiers_.is_lent(*node)) --needed;
        }
        if (needed > tiers_.lendable()) return std::nullopt;

        Resumption resumption{.computed = start.position, .miss = explain(path, start.position, limit)};
        PageLoan loan(tiers_);
        // What was lost is no longer held, so the next start is an earlier one.
        if (!restore(start, slot, loan.pages)) continue;
        if (path.diverges) resumption.divergence = path.shared;
        while (std::ssize(loan.pages) < page_count) loan.pages.push_back(tiers_.lend_new());
        resumption.pages = std::exchange(loan.pages, {});
        return resumption;
    }
}

void PrefixCache::store(std::span<const int32_t> tokens, std::span<const PageSet> pages, int32_t slot,
                        SnapshotKind kind) {
    if (!enabled() || tokens.empty()) return;
    CacheNode* node = &tree_.root();
    for (size_t first = 0; first < tokens.size(); first += page_tokens) {
        node = &tree_.child(*node, tokens.subspan(first, std::min<size_t>(page_tokens, tokens.size() - first)));
        // The sequence may go on filling a page that a short node shares, but only past that node's tokens.
        tiers_.keep_page(*node, pages[first / page_tokens]);
    }
    if (node->kind != SnapshotKind::system_end) node->kind = kind;
    tiers_.touch(*node, true);
    const CachePath path = tree_.find(tokens);
    if (needs_snapshots()) {
        tiers_.keep_state(*node, slot);
        thin(path);
    }
    queue_for_disk(*node, path);
    if (tree_.nodes().size() > prune_at_) prune();
}

void PrefixCache::thin(const CachePath& path) {
    std::vector<CacheNode*> kept;
    std::copy_if(path.nodes.begin(), path.nodes.end(), std::back_inserter(kept),
                 [&](CacheNode* node) { return tiers_.holds(*node, true); });
    while (std::ssize(kept) > checkpoints_) {
        // The gap that a removal leaves matters less the further back it lies, so snapshots thin out with age.
        const auto loss = [&](size_t i) {
            const double gap = kept[i + 1]->end - (i == 0 ? 0 : kept[i - 1]->end);
            const double worth = kept[i]->kind == SnapshotKind::system_end ? 1e6 : 1;
            return worth * gap / (kept.back()->end - kept[i]->end);
        };
        size_t least = 0;
        for (size_t i = 1; i + 1 < kept.size(); ++i) {
            if (loss(i) < loss(least)) least = i;
        }
        tiers_.drop(*kept[least], true);
        kept[least]->state_evicted = false;
        if (!kept[least]->full()) tiers_.drop(*kept[least], false);
        kept.erase(kept.begin() + static_cast<ptrdiff_t>(least));
    }
}

void PrefixCache::forget(std::span<const int32_t> tokens) {
    for (CacheNode* node : tree_.find(tokens).nodes) {
        tiers_.drop(*node, true);
        tiers_.drop(*node, false);
    }
}

void PrefixCache::queue_for_disk(CacheNode& node, const CachePath& path) {
    if (tiers_.disk() == nullptr || node.end < least_saved_tokens) return;
    if (node.kind == SnapshotKind::interval || node.kind == SnapshotKind::divergence) return;
    // A snapshot is large, so one that the conversation has left behind is not worth the disk's wear.
    std::erase_if(unsaved_, [&](CacheNode* older) {
        if (older != &node && (older->kind != node.kind || older->kind == SnapshotKind::system_end)) return false;
        return std::find(path.nodes.begin(), path.nodes.end(), older) != path.nodes.end();
    });
    unsaved_.push_back(&node);
    saving_.clear();
}

bool PrefixCache::save_next() {
    if (tiers_.disk()->busy()) return false;
    CacheNode& last = *unsaved_.front();
    if (saving_.empty()) {
        saving_ = chain_to(&last);
        std::reverse(saving_.begin(), saving_.end());
    }
    const bool resumable = !needs_snapshots() || tiers_.holds(last, true);
    while (resumable && !saving_.empty()) {
        CacheNode& node = *saving_.back();
        saving_.pop_back();
        if (tiers_.save(node, false) && !saving_.empty()) return true;
    }
    if (resumable && needs_snapshots()) tiers_.save(last, true);
    saving_.clear();
    unsaved_.pop_front();
    return true;
}

void PrefixCache::prune() {
    tree_.prune([&](CacheNode& node) {
        return !tiers_.holds(node, false) && !tiers_.holds(node, true) &&
               std::find(unsaved_.begin(), unsaved_.end(), &node) == unsaved_.end();
    });
    prune_at_ = tree_.nodes().size() + nodes_between_prunings;
}

}  // namespace quern
