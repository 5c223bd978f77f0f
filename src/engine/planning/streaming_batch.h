#pragma once

#include <cstdint>

#include "base/units.h"

namespace quern {

inline constexpr int32_t least_streaming_rows = 2048;

/// The tokens of a prompt's batch beside weights on the host. Each batch carries all of those over the bus, so the more
/// they are, the larger a batch is worth its memory: up to 2 GiB more on the card, and as much on the host.
constexpr int32_t streaming_batch(uint64_t streamed_bytes, uint64_t card_bytes, uint64_t free_host_bytes) {
    if (free_host_bytes < streamed_bytes + 6 * gibibyte) return least_streaming_rows;
    if (streamed_bytes >= 48 * gibibyte && card_bytes >= 14 * gibibyte) return 8192;
    return streamed_bytes >= 24 * gibibyte && card_bytes >= 10 * gibibyte ? 4096 : least_streaming_rows;
}

}  // namespace quern
