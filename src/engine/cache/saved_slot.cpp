#include "engine/cache/saved_slot.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "base/files.h"
#include "base/mapped_file.h"

namespace quern {
namespace {

struct Entry {
    EntryHeader header;
    std::span<const std::byte> payload;
};

std::vector<Entry> read_entries(std::span<const std::byte> bytes, const std::string& path) {
    std::vector<Entry> entries;
    do {
        Entry& entry = entries.emplace_back();
        if (bytes.size() < sizeof entry.header) fail("{} is not a whole saved slot", path);
        std::memcpy(&entry.header, bytes.data(), sizeof entry.header);
        bytes = bytes.subspan(sizeof entry.header);
        if (!entry.header.well_formed()) fail("{} is not a slot that this version of Quern saved", path);
        if (entry.header.payload_bytes > bytes.size()) fail("{} is cut short", path);
        entry.payload = bytes.first(entry.header.payload_bytes);
        bytes = bytes.subspan(entry.payload.size());
        if (entry.header.checksum != entry.header.checksum_with(entry.payload)) fail("{} is damaged", path);
    } while (!bytes.empty());
    return entries;
}

}  // namespace

SlotTransfer export_sequence(PrefixCache& cache, std::span<const int32_t> tokens, const std::string& path) {
    CacheNode* last = cache.resumable_end(tokens);
    if (last == nullptr) fail("the slot holds no cached sequence");
    SlotTransfer transfer{.tokens = last->end};
    AtomicFile file(path, OutputFile::Access::owner_only);
    const auto write = [&](CacheNode& node, bool is_state) {
        const SharedBytes payload = cache.tiers().fetch(node, is_state);
        if (!payload) fail("the slot's sequence is no longer cached");
        EntryHeader header = header_of(node, is_state);
        header.payload_bytes = payload->size();
        header.checksum = header.checksum_with(*payload);
        file.write(std::as_bytes(std::span(&header, 1)));
        file.write(*payload);
        transfer.bytes += sizeof header + payload->size();
    };
    for (CacheNode* node : chain_to(last)) write(*node, false);
    if (cache.needs_snapshots()) write(*last, true);
    file.commit();
    return transfer;
}

SlotTransfer import_sequence(PrefixCache& cache, const std::string& path, std::vector<int32_t>& tokens) {
    if (!cache.enabled()) fail("a slot cannot be restored while the prompt cache is off");
    CacheTiers& tiers = cache.tiers();
    const MappedFile file(path);
    std::vector<Entry> entries = read_entries(file.bytes(), path);
    std::span<const std::byte> state;
    if (entries.back().header.is_state != 0) {
        state = entries.back().payload;
        entries.pop_back();
    }
    const Digest first = entries.empty() ? Digest{} : entries[0].header.parent;
    const bool converts = std::ranges::count(cache.identity().convertible(), first) > 0;
    // The payload as this model takes it, or null.
    const auto fitted = [&](std::span<const std::byte> payload, bool is_state) -> SharedBytes {
        if (converts) return cache.identity().converted(first, payload, is_state);
        if (payload.size() != tiers.size_of(is_state)) return nullptr;
        return std::make_shared<Bytes>(payload.begin(), payload.end());
    };
    Digest expected = converts ? first : cache.identity().current();
    bool fits = !entries.empty() && fitted(state, true) && fitted(entries[0].payload, false);
    for (const Entry& entry : entries) {
        fits = fits && entry.header.parent == expected && entry.payload.size() == entries[0].payload.size() &&
               (entry.header.token_count == page_tokens || &entry == &entries.back());
        expected = expected.extended(std::as_bytes(entry.header.used_tokens()));
    }
    if (!fits) fail("{} was saved with another model file, drafter file or KV type", path);
    if (std::ssize(entries) > tiers.lendable()) fail("the context has no room for {}", path);

    CacheNode* node = &cache.tree().root();
    PageLoan loan(tiers);
    tokens.clear();
    for (const Entry& entry : entries) {
        node = &cache.tree().child(*node, entry.header.used_tokens());
        tiers.adopt(*node, false, *fitted(entry.payload, false));
        if (const std::optional<PageSet> page = tiers.lend(*node)) loan.pages.push_back(*page);
        tokens.insert(tokens.end(), node->tokens.begin(), node->tokens.end());
    }
    if (cache.needs_snapshots()) tiers.adopt(*node, true, *fitted(state, true));
    node->kind = SnapshotKind::end;
    tiers.touch(*node, true);
    return {.tokens = node->end, .bytes = file.bytes().size()};
}

}  // namespace quern
