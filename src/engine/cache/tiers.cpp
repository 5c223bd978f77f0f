#include "engine/cache/tiers.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/host_memory.h"
#include "base/log.h"

namespace quern {

CacheTiers::CacheTiers(KvStore& store, CacheTree& tree, const CacheSettings& settings, const CacheIdentity& identity)
    : store_(store),
      tree_(tree),
      identity_(identity),
      model_pages_(0, store.capacity().pages()),
      drafter_pages_(0, store.has_drafter_pages() ? model_pages_.size() : 0),
      states_(store.capacity().slots, store.capacity().snapshots),
      host_budget_(std::min(settings.host_bytes, host_memory_size().available_bytes / 2)) {
    if (settings.checkpoints == 0 || settings.disk_folder.empty() || settings.disk_bytes == 0) return;
    try {
        disk_ = std::make_unique<DiskStore>(settings.disk_folder, settings.disk_bytes, tree.root().digest);
    } catch (const std::exception& error) {
        log::warning("prompts will not be saved to disk: {}", error.what());
        return;
    }
    load_disk_index();
}

void CacheTiers::load_disk_index() {
    std::vector<Digest> identities = identity_.convertible();
    identities.insert(identities.begin(), identity_.current());
    const std::vector<EntryHeader> headers = disk_->read_headers(identities);
    std::multimap<Digest, size_t> by_parent;
    for (size_t i = 0; i < headers.size(); ++i) by_parent.emplace(headers[i].parent, i);
    std::vector<CacheNode*> nodes(headers.size());
    // A sequence may have begun under one identity and gone on under another, so a node is looked for under each.
    struct Parent {
        CacheNode* node;
        std::vector<Digest> digests;
    };
    std::set<const CacheNode*> reached;
    for (std::vector<Parent> parents{{&tree_.root(), identities}}; !parents.empty();) {
        const Parent parent = std::move(parents.back());
        parents.pop_back();
        for (size_t i = 0; i < identities.size(); ++i) {
            for (auto [entry, last] = by_parent.equal_range(parent.digests[i]); entry != last; ++entry) {
                const EntryHeader& header = headers[entry->second];
                const bool is_state = header.is_state != 0;
                Parent child{&tree_.child(*parent.node, header.used_tokens()), parent.digests};
                for (Digest& digest : child.digests) digest = digest.extended(std::as_bytes(header.used_tokens()));
                nodes[entry->second] = child.node;
                if (i > 0) disk_->stand_in(child.node->digest, is_state, identities[i], child.digests[i]);
                if (is_state) child.node->kind = header.kind;
                if (!is_state && child.node->full() && reached.insert(child.node).second)
                    parents.push_back(std::move(child));
            }
        }
    }
    // A shared start was written long ago, but is as recent as the last sequence that builds on it.
    for (size_t i = 0; i < nodes.size(); ++i) {
        if (nodes[i] != nullptr && nodes[i]->children.empty()) touch(*nodes[i], headers[i].is_state != 0);
    }
}

template <class Predicate>
std::vector<CacheTiers::Item> CacheTiers::by_age(Predicate wanted) {
    std::vector<Item> items;
    for (CacheNode& node : tree_.nodes()) {
        for (const Item item : {Item{&node, true}, Item{&node, false}}) {
            if (wanted(item)) items.push_back(item);
        }
    }
    std::stable_sort(items.begin(), items.end(), [](Item a, Item b) {
        return std::pair(a.holding().last_used, b.node->end) < std::pair(b.holding().last_used, a.node->end);
    });
    return items;
}

int32_t CacheTiers::place_in(const Pool& pool, Item item) const {
    if (item.is_state != (&pool == &states_)) return -1;
    return &pool == &drafter_pages_ ? item.node->drafter_page : item.holding().device;
}

int32_t CacheTiers::take(Pool& pool) {
    if (pool.free() > 0) return pool.take();
    // Several pages at a time, so that the search is shared among them.
    const int32_t wanted = &pool == &states_ ? 1 : std::max(1, pool.size() / 128);
    const auto evictable = [&](Item item) { return place_in(pool, item) >= 0 && !pool.is_lent(place_in(pool, item)); };
    for (const Item item : by_age(evictable)) {
        demote(item);
        if (pool.free() >= wanted) break;
    }
    return pool.take();
}

void CacheTiers::release_device(Item item) {
    for (Pool* pool : {&model_pages_, &drafter_pages_, &states_}) {
        if (const int32_t place = place_in(*pool, item); place >= 0) pool->release(place);
    }
    item.holding().device = -1;
    if (!item.is_state) item.node->drafter_page = no_page;
}

void CacheTiers::demote(Item item) {
    Holding& holding = item.holding();
    if (make_host_room(size_of(item.is_state), holding.last_used)) {
        holding.host = fetch(*item.node, item.is_state);
        host_bytes_ += holding.host->size();
    }
    release_device(item);
    if (item.is_state) item.node->state_evicted = true;
}

bool CacheTiers::make_host_room(uint64_t bytes, uint64_t for_time) {
    if (bytes > host_budget_) return false;
    if (host_bytes_ + bytes <= host_budget_) return true;
    const uint64_t target = host_budget_ - std::max(bytes, host_budget_ / 64);
    for (const Item item : by_age([&](Item old) { return old.holding().host && old.holding().last_used < for_time; })) {
        release_host(item.holding());
        if (host_bytes_ <= target) break;
    }
    return host_bytes_ + bytes <= host_budget_;
}

void CacheTiers::release_host(Holding& holding) {
    if (holding.host) host_bytes_ -= holding.host->size();
    holding.host.reset();
}

int32_t CacheTiers::lendable() const {
    return store_.has_drafter_pages() ? std::min(model_pages_.lendable(), drafter_pages_.lendable())
                                      : model_pages_.lendable();
}

bool CacheTiers::is_lent(const CacheNode& node) const {
    return node.page.device >= 0 && model_pages_.is_lent(node.page.device) &&
           (node.drafter_page == no_page || drafter_pages_.is_lent(node.drafter_page));
}

PageSet CacheTiers::lend_new() {
    Reservation model(model_pages_, take(model_pages_));
    const int32_t drafter = store_.has_drafter_pages() ? drafter_pages_.lend(take(drafter_pages_)) : no_page;
    return {model_pages_.lend(model.keep()), drafter};
}

std::optional<PageSet> CacheTiers::lend(CacheNode& node) {
    if (node.page.device < 0) {
        const SharedBytes bytes = fetch(node, false);
        if (!bytes) return std::nullopt;
        adopt(node, false, *bytes);
    }
    if (node.drafter_page != no_page) drafter_pages_.lend(drafter_pages_.share(node.drafter_page));
    return PageSet{model_pages_.lend(model_pages_.share(node.page.device)), node.drafter_page};
}

void CacheTiers::take_back(std::span<const PageSet> pages) {
    for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
        model_pages_.take_back(page->model);
        if (page->drafter != no_page) drafter_pages_.take_back(page->drafter);
    }
}

bool CacheTiers::holds(CacheNode& node, bool is_state) const {
    const Holding& holding = node.holding(is_state);
    return holding.device >= 0 || holding.host || (disk_ && disk_->contains(disk_->name_of(node.digest, is_state)));
}

void CacheTiers::touch(CacheNode& node, bool with_state) {
    ++clock_;
    if (with_state) node.state.last_used = clock_;
    if (with_state && disk_) disk_->touch(disk_->name_of(node.digest, true));
    for (CacheNode* before = &node; before->parent != nullptr; before = before->parent) {
        before->page.last_used = clock_;
        if (disk_) disk_->touch(disk_->name_of(before->digest, false));
    }
}

void CacheTiers::keep_page(CacheNode& node, PageSet page) {
    if (node.page.device < 0) {
        node.page.device = model_pages_.share(page.model);
        release_host(node.page);
    }
    if (node.drafter_page != no_page || page.drafter == no_page) return;
    node.drafter_page = drafter_pages_.share(page.drafter);
    node.disk_lacks_drafter =
        store_.has_sparse_history() && disk_ && disk_->contains(disk_->name_of(node.digest, false));
}

void CacheTiers::keep_state(CacheNode& node, int32_t slot) {
    if (node.state.device >= 0 || node.state.host) return;
    Reservation state(states_, take(states_));
    store_.copy_state(state.place(), slot, node.end);
    node.state.device = state.keep();
}

void CacheTiers::adopt(CacheNode& node, bool is_state, std::span<const std::byte> bytes) {
    Holding& holding = node.holding(is_state);
    if (holding.device >= 0) return;
    release_host(holding);
    if (is_state) {
        Reservation state(states_, take(states_));
        store_.write_state(state.place(), node.end, bytes);
        holding.device = state.keep();
        return;
    }
    const auto is_zero = [](std::byte value) { return value == std::byte{}; };
    const bool skipped = store_.has_sparse_history() && std::ranges::all_of(store_.drafter_part(bytes), is_zero);
    Reservation model(model_pages_, take(model_pages_));
    Reservation drafter(drafter_pages_, store_.has_drafter_pages() && !skipped ? take(drafter_pages_) : no_page);
    store_.write_page({model.place(), drafter.place()}, bytes);
    holding.device = model.keep();
    node.drafter_page = drafter.keep();
}

bool CacheTiers::restore_state(CacheNode& node, int32_t slot) {
    if (node.state.device >= 0) {
        store_.copy_state(slot, node.state.device, node.end);
        return true;
    }
    const SharedBytes bytes = fetch(node, true);
    if (bytes) store_.write_state(slot, node.end, *bytes);
    return bytes != nullptr;
}

SharedBytes CacheTiers::read_from_disk(const CacheNode& node, bool is_state) {
    const std::string name = disk_->name_of(node.digest, is_state);
    const std::optional<Digest> other = disk_->identity_of_stand_in(name);
    SharedBytes bytes = disk_->read(name);
    if (bytes && other) bytes = identity_.converted(*other, *bytes, is_state);
    if (bytes && bytes->size() == size_of(is_state)) return bytes;
    disk_->remove(name);
    return nullptr;
}

SharedBytes CacheTiers::fetch(CacheNode& node, bool is_state) {
    const Holding& holding = node.holding(is_state);
    if (holding.host) return holding.host;
    if (holding.device < 0) return disk_ ? read_from_disk(node, is_state) : nullptr;
    auto bytes = std::make_shared<Bytes>(size_of(is_state));
    if (is_state) {
        store_.read_state(holding.device, node.end, *bytes);
    } else {
        store_.read_page({holding.device, node.drafter_page}, *bytes);
    }
    return bytes;
}

void CacheTiers::drop(CacheNode& node, bool is_state) {
    release_device({&node, is_state});
    release_host(node.holding(is_state));
    if (disk_) disk_->remove(disk_->name_of(node.digest, is_state));
}

bool CacheTiers::save(CacheNode& node, bool is_state) {
    const std::string name = disk_->name_of(node.digest, is_state);
    const bool outdated = !is_state && std::exchange(node.disk_lacks_drafter, false);
    if (disk_->contains(name) && !outdated) return false;
    SharedBytes bytes = fetch(node, is_state);
    if (!bytes) return false;
    if (outdated) disk_->remove(name);
    disk_->write(name, header_of(node, is_state), std::move(bytes));
    return true;
}

}  // namespace quern
