#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "device/kv_layout.h"
#include "engine/cache/digest.h"

namespace quern {

/// Why a snapshot was taken. The values are stored.
enum class SnapshotKind : uint32_t {
    interval = 0,
    system_end = 1,
    reply = 2,       ///< just before the end of a prompt
    divergence = 3,  ///< where two prompts parted
    end = 4,         ///< where a request stopped
};

using Bytes = std::vector<std::byte>;
using SharedBytes = std::shared_ptr<const Bytes>;

/// Precedes a page or a recurrent state, in the disk tier and in a saved slot. Little-endian.
struct EntryHeader {
    static constexpr std::array<char, 8> expected_magic{'Q', 'U', 'E', 'R', 'N', 'K', 'V', '\0'};
    static constexpr uint32_t current_version = 1;

    std::array<char, 8> magic = expected_magic;
    uint32_t version = current_version;
    uint32_t is_state = 0;
    /// Of the model and every token before these.
    Digest parent;
    SnapshotKind kind = SnapshotKind::interval;
    uint32_t token_count = 0;
    std::array<int32_t, page_tokens> tokens{};
    uint64_t payload_bytes = 0;
    /// Of the payload and the fields above.
    Digest checksum;

    bool well_formed() const {
        return magic == expected_magic && version == current_version && token_count > 0 && token_count <= page_tokens;
    }
    std::span<const int32_t> used_tokens() const { return std::span(tokens).first(token_count); }

    Digest checksum_with(std::span<const std::byte> payload) const {
        return Digest{}
            .extended(std::as_bytes(std::span(this, 1)).first(sizeof *this - sizeof checksum))
            .extended(payload);
    }
};

static_assert(std::has_unique_object_representations_v<EntryHeader> && sizeof(EntryHeader) == 320);

}  // namespace quern
