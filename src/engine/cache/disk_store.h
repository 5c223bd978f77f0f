#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/cache/entry.h"

namespace quern {

/// A folder of cache entries within a budget, written in the background. Entries of every model count towards the
/// budget, and the least recently used go first. A failure costs a warning and the entry, never a request.
class DiskStore {
public:
    DiskStore(std::string folder, uint64_t budget, const Digest& identity);
    /// Completes the writes.
    ~DiskStore();

    /// The headers of the entries that were stored under any of these, oldest first.
    std::vector<EntryHeader> read_headers(std::span<const Digest> identities) const;
    /// Unless the node has an entry of its own, its name now leads to this one of another identity.
    void stand_in(const Digest& node, bool is_state, const Digest& other_identity, const Digest& other_node);
    std::optional<Digest> identity_of_stand_in(const std::string& name) const;

    std::string name_of(const Digest& node, bool is_state) const;
    bool contains(const std::string& name) const;
    void touch(const std::string& name);
    /// Null if the entry is gone or damaged, and then it is forgotten.
    SharedBytes read(const std::string& name);
    void write(const std::string& name, const EntryHeader& header, SharedBytes payload);
    void remove(const std::string& name);

    /// Whether so much awaits writing that the caller should hold back.
    bool busy() const;
    uint64_t bytes() const;

private:
    struct File {
        std::string name;
        uint64_t bytes = 0;
        SharedBytes unwritten;
    };
    struct StandIn {
        std::string name;
        Digest identity;
    };
    /// Without a payload, a removal.
    struct Job {
        std::string name;
        EntryHeader header;
        SharedBytes payload;
    };

    void scan();
    /// The file that a name leads to.
    const std::string& file_of(const std::string& name) const;
    void forget(const std::string& name);
    void work();
    bool perform(Job& job);

    std::string folder_;
    uint64_t budget_;
    Digest identity_;

    mutable std::mutex mutex_;
    std::condition_variable changed_;
    std::list<File> files_;  ///< least recently used first
    std::unordered_map<std::string, std::list<File>::iterator> index_;
    std::unordered_map<std::string, StandIn> stand_ins_;
    uint64_t bytes_ = 0;
    uint64_t unwritten_bytes_ = 0;
    std::deque<Job> jobs_;
    bool closing_ = false;
    bool warned_ = false;
    std::thread writer_;
};

/// Entries do not say which kernels wrote them. So when one of `faulty_kernels` is new to the folder, all its entries
/// are deleted, and the folder notes the name. An Error if that fails, since they would give wrong answers.
void drop_suspect_entries(const std::string& folder, const std::vector<std::string>& faulty_kernels);

}  // namespace quern
