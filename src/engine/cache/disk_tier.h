#pragma once

#include <memory>

#include "engine/cache/disk_store.h"
#include "engine/cache/identity.h"
#include "engine/cache/task_thread.h"
#include "engine/cache/tree.h"

namespace quern {

/// The tree's pages and states as entries of a DiskStore. Nothing here waits for the disk, once it is constructed.
class DiskTier {
public:
    /// Adds what the folder holds to the tree, and brings the folder within its budget.
    DiskTier(const CacheSettings& settings, const CacheIdentity& identity, const KvStore& kv_store, CacheTree& tree);

    bool contains(const CacheNode& node, bool is_state) const { return files_.contains(name_of(node, is_state)); }
    /// Whether it is there and lacks nothing.
    bool is_current(const CacheNode& node, bool is_state) const;
    /// Of the node's state, and its page and those before it.
    void touch(const CacheNode& node, DiskStore::Touch how);
    /// The bytes are as the loaded model takes them, or null if the entry is lost.
    PendingBytes start_reading(const CacheNode& node, bool is_state);
    void write(CacheNode& node, bool is_state, SharedBytes bytes);
    void remove(const CacheNode& node, bool is_state) { files_.remove(name_of(node, is_state)); }

    const DiskStore& files() const { return files_; }

private:
    const std::string& name_of(const CacheNode& node, bool is_state) const;
    void load_index(CacheTree& tree);

    const CacheIdentity& identity_;
    const KvStore& kv_store_;
    DiskStore files_;
    TaskThread reader_;
};

}  // namespace quern
