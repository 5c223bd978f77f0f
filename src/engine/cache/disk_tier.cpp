#include "engine/cache/disk_tier.h"

#include <map>
#include <set>
#include <utility>

#include "engine/kv_store.h"

namespace quern {

DiskTier::DiskTier(const CacheSettings& settings, const CacheIdentity& identity, const KvStore& kv_store,
                   CacheTree& tree)
    : identity_(identity), kv_store_(kv_store), files_(settings.disk_folder, settings.disk_bytes, identity.current()) {
    load_index(tree);
    // A shared start may have been written long ago, but is as recent as the last sequence that builds on it.
    for (const CacheNode& node : tree.nodes()) {
        if (node.children.empty()) touch(node, DiskStore::Touch::as_recent_as_the_first);
    }
    files_.trim();
}

void DiskTier::load_index(CacheTree& tree) {
    std::vector<Digest> identities = identity_.convertible();
    identities.insert(identities.begin(), identity_.current());
    const std::vector<EntryHeader> headers = files_.read_headers(identities);
    std::multimap<Digest, const EntryHeader*> by_parent;
    for (const EntryHeader& header : headers) by_parent.emplace(header.parent, &header);
    // A sequence may have begun under one identity and gone on under another, so a node is looked for under each.
    struct Parent {
        CacheNode* node;
        std::vector<Digest> digests;
    };
    std::set<const CacheNode*> reached;
    for (std::vector<Parent> parents{{&tree.root(), identities}}; !parents.empty();) {
        const Parent parent = std::move(parents.back());
        parents.pop_back();
        for (size_t i = 0; i < identities.size(); ++i) {
            for (auto [entry, last] = by_parent.equal_range(parent.digests[i]); entry != last; ++entry) {
                const EntryHeader& header = *entry->second;
                const bool is_state = header.is_state != 0;
                Parent child{&tree.child(*parent.node, header.used_tokens()), parent.digests};
                for (Digest& digest : child.digests) digest = digest.extended(std::as_bytes(header.used_tokens()));
                if (i > 0) files_.stand_in(child.node->digest, is_state, identities[i], child.digests[i]);
                if (is_state) child.node->kind = header.kind;
                // An entry does not say where its prompt ended.
                child.node->prompt_end = child.node->end;
                if (!is_state && child.node->full() && reached.insert(child.node).second)
                    parents.push_back(std::move(child));
            }
        }
    }
}

const std::string& DiskTier::name_of(const CacheNode& node, bool is_state) const {
    std::string& name = node.disk_names[is_state ? 1 : 0];
    if (name.empty()) name = files_.name_of(node.digest, is_state);
    return name;
}

bool DiskTier::is_current(const CacheNode& node, bool is_state) const {
    return contains(node, is_state) && (is_state || !node.disk_lacks_drafter);
}

void DiskTier::touch(const CacheNode& node, DiskStore::Touch how) {
    std::vector<std::string> names{name_of(node, true)};
    for (const CacheNode* page = &node; page->parent != nullptr; page = page->parent)
        names.push_back(name_of(*page, false));
    files_.touch(names, how);
}

PendingBytes DiskTier::start_reading(const CacheNode& node, bool is_state) {
    const uint64_t size = is_state ? kv_store_.snapshot_bytes() : kv_store_.page_bytes();
    return reader_.post([this, name = name_of(node, is_state), is_state, size]() -> std::shared_ptr<Bytes> {
        DiskStore::Contents contents = files_.read(name);
        if (contents.payload && contents.other_identity)
            contents.payload = identity_.converted(*contents.other_identity, *contents.payload, is_state);
        if (contents.payload && contents.payload->size() == size) return contents.payload;
        files_.remove(name);
        return nullptr;
    });
}

void DiskTier::write(CacheNode& node, bool is_state, SharedBytes bytes) {
    if (!is_state && std::exchange(node.disk_lacks_drafter, false)) remove(node, false);
    files_.write(name_of(node, is_state), header_of(node, is_state), std::move(bytes));
}

}  // namespace quern
