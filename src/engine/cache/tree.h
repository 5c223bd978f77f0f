#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/cache/entry.h"

namespace quern {

/// Where a page or a state is, apart from the disk.
struct Holding {
    int32_t device = -1;
    SharedBytes host;
    uint64_t last_used = 0;
};

/// Up to a page of tokens that follow those of its ancestors. Only a full node has children; a shorter one marks a
/// place where a sequence stopped or a snapshot was taken. A node outlives its data, to explain later misses.
struct CacheNode {
    CacheNode* parent = nullptr;
    std::vector<CacheNode*> children;
    std::vector<int32_t> tokens;
    int32_t end = 0;  ///< tokens from the start of the sequence
    Digest digest;

    Holding page;
    /// In the drafter's pool, while `page` is on the device. A sparse history may have none.
    int32_t drafter_page = -1;
    /// Whether the page on disk was saved before a later sequence gave the drafter these tokens.
    bool disk_lacks_drafter = false;
    /// The disk tier keeps its names for the page and the state here, since each turn asks about every node on its
    /// path.
    mutable std::string disk_names[2];
    Holding state;  ///< the snapshot after the last token
    SnapshotKind kind = SnapshotKind::interval;
    bool state_evicted = false;
    /// Of the requests whose tokens were stored here, the furthest that a client's own reached. Later tokens were
    /// generated, or prefilled while idle.
    int32_t prompt_end = 0;
    /// How many restorations are bringing its page or state to the device.
    int32_t arrivals = 0;
    std::atomic<int32_t> pins = 0;

    bool full() const { return tokens.size() == page_tokens; }
    /// Among the pages of its sequence.
    int32_t page_index() const { return (end - 1) / page_tokens; }
    Holding& holding(bool is_state) { return is_state ? state : page; }
    const Holding& holding(bool is_state) const { return is_state ? state : page; }
};

/// A node's page or its state.
struct CacheItem {
    CacheNode* node = nullptr;
    bool is_state = false;

    Holding& holding() const { return node->holding(is_state); }
    bool operator==(const CacheItem&) const = default;
};

/// A pointer that keeps its node, and so the node's ancestors, from being pruned. It does not keep their data.
class NodePin {
public:
    NodePin() = default;
    explicit NodePin(CacheNode& node) : node_(&node) { ++node.pins; }
    NodePin(const NodePin& other) : node_(other.node_) {
        if (node_ != nullptr) ++node_->pins;
    }
    NodePin& operator=(NodePin other) noexcept {
        std::swap(node_, other.node_);
        return *this;
    }
    ~NodePin() {
        if (node_ != nullptr) --node_->pins;
    }

    CacheNode* get() const { return node_; }
    CacheNode& operator*() const { return *node_; }
    CacheNode* operator->() const { return node_; }
    explicit operator bool() const { return node_ != nullptr; }

private:
    CacheNode* node_ = nullptr;
};

/// What the tree knows of a sequence.
struct CachePath {
    /// The nodes whose tokens are all a prefix of it, by ascending end.
    std::vector<CacheNode*> nodes;
    /// The most tokens that it shares with any sequence seen.
    int32_t shared = 0;
    /// Whether one of those goes on differently from there.
    bool diverges = false;
};

class CacheTree {
public:
    explicit CacheTree(const Digest& identity) { root_.digest = identity; }
    CacheTree(const CacheTree&) = delete;
    CacheTree& operator=(const CacheTree&) = delete;

    CacheNode& root() { return root_; }
    std::list<CacheNode>& nodes() { return nodes_; }

    CachePath find(std::span<const int32_t> tokens);
    /// Adds it if need be.
    CacheNode& child(CacheNode& parent, std::span<const int32_t> tokens);
    /// Removes childless nodes for which `unwanted` holds, and the parents that this leaves so.
    template <class Predicate>
    void prune(Predicate unwanted) {
        // Children are younger than their parents.
        for (auto node = nodes_.end(); node != nodes_.begin();) {
            if (!(--node)->children.empty() || node->pins > 0 || !unwanted(*node)) continue;
            std::erase(node->parent->children, &*node);
            node = nodes_.erase(node);
        }
    }

private:
    CacheNode root_;
    std::list<CacheNode> nodes_;
};

int32_t common_prefix(std::span<const int32_t> a, std::span<const int32_t> b);

/// The nodes from the root's child down to `node`.
std::vector<CacheNode*> chain_to(CacheNode* node);
/// All of its sequence, up to its end.
std::vector<int32_t> tokens_up_to(CacheNode& node);

EntryHeader header_of(const CacheNode& node, bool is_state);

}  // namespace quern
