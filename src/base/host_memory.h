#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace quern {

struct HostMemorySize {
    uint64_t total_bytes = 0;
    /// What can be taken without swapping.
    uint64_t available_bytes = 0;
};

/// The machine's memory, or the container's share of it. Linux tells in files under `root_folder`.
HostMemorySize host_memory_size(const std::string& root_folder = "/");

struct FreeHostBlock {
    void operator()(std::byte* block) const;
};

using HostBlock = std::unique_ptr<std::byte, FreeHostBlock>;

/// Uninitialised memory. Large blocks ask for huge pages, since streaming weights would otherwise thrash the TLB.
HostBlock allocate_host_block(uint64_t bytes, uint64_t alignment);

/// Keeps it from being swapped out.
void lock_host_memory(std::byte* start, uint64_t bytes);

}  // namespace quern
