#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/gpu/kernels.h"

namespace quern::gpu {

/// Whether it takes kernels/attend_integers.h: where that loop is shorter than in f16 for up to 32 queries. Heads of 96
/// are rotated in thirds, whose sizes may differ too much to share a scale.
constexpr bool has_integer_scores(MatrixUnit unit, int head_size) {
    if (unit == MatrixUnit::dpas) return head_size != 96;
    return (unit == MatrixUnit::wmma_rdna3 || unit == MatrixUnit::wmma_rdna4) && head_size >= 128;
}

/// The blocks of queries before `end`, `count` of them, and the operations that they take at the deepest context.
struct QueryBlocks {
    int32_t end = 0;
    int32_t count = 0;
    double work = 0;
};

/// Cuts the batch's blocks of `queries` queries into launches that stay within `most_work` operations, and within a
/// grid's side. The last blocks see the most keys, so they come first.
inline std::vector<QueryBlocks> cut_query_blocks(const AttentionArgs& attention, int32_t queries, bool plain,
                                                 double most_work) {
    // Without a matrix unit, the same work takes about eight times as long.
    const double block_work = (plain ? 8.0 : 1.0) * 4 * queries * attention.cache.heads * attention.cache.head_size *
                              page_tokens * attention.batch.pages_per_slot;
    const int32_t blocks = attention.most_query_blocks(queries);
    const auto most = static_cast<int32_t>(std::clamp(most_work / block_work, 1.0, 65535.0));
    const int32_t launches = ceil_div(blocks, most);
    const auto boundary = [&](int32_t part) { return static_cast<int32_t>(int64_t{blocks} * part / launches); };
    std::vector<QueryBlocks> parts;
    for (int32_t i = launches; i > 0; --i) {
        const int32_t count = boundary(i) - boundary(i - 1);
        parts.push_back({boundary(i), count, count * block_work});
    }
    return parts;
}

/// The blocks among which copy_kv shares out one head's tiles. The context's depth is not known when it is recorded,
/// and with a block for every possible tile, a shallow one would start thousands in vain.
inline int32_t kv_copy_blocks(const AttentionArgs& attention, const DeviceTraits& traits) {
    return std::min(attention.batch.pages_per_slot, ceil_div(8 * traits.multiprocessors, attention.cache.heads));
}

}  // namespace quern::gpu
