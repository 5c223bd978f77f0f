#pragma once

#include "backends/gpu/kernels/common.h"

/// Copying experts, which has a kernel of its own and also rides along with a GEMV.
namespace quern::gpu::kernels {

/// Which expert of a part's source goes to which place of its destination. A negative one is left out.
struct ExpertMove {
    int64_t from;
    int64_t to;
};

/// This block's share of `count` moves, among a row of `blocks`. A load takes microseconds to cross the bus, so each
/// thread has several under way, and even a single expert is spread over many blocks.
template <class Moves>
QUERN_DEVICE void copy_part(const CopiedPart& part, int count, int blocks, Moves move_at) {
    constexpr int loads = 4;
    const int quads = part.bytes / 16;
    const int chunks = ceil_div(quads, loads * block_threads());
    QUERN_ROLLED
    for (int chunk = block_x(); chunk < count * chunks; chunk += blocks) {
        const ExpertMove move = move_at(chunk / chunks);
        if (move.from < 0) continue;
        const auto* source = &view<Words<4>>(part.source + move.from * part.bytes);
        auto* destination = &view<Words<4>>(part.destination + move.to * part.bytes);
        const int first = chunk % chunks * loads * block_threads() + thread_index();
        Words<4> words[loads];
        QUERN_UNROLL
        for (int i = 0; i < loads; ++i) words[i] = load_words(source + smaller(first + i * block_threads(), quads - 1));
        QUERN_UNROLL
        for (int i = 0; i < loads; ++i) {
            if (first + i * block_threads() < quads) destination[first + i * block_threads()] = words[i];
        }
    }
}

QUERN_DEVICE void fetch_part(const CopiedPart& part, const MissedExperts& missed, int blocks) {
    const int count = *missed.count;
    copy_part(part, count, blocks, [&](int i) { return ExpertMove{missed.moves[2 * i], missed.moves[2 * i + 1]}; });
    if (missed.slots == nullptr || block_x() > 0 || block_y() > 0) return;
    for (int i = thread_index(); i < count; i += block_threads())
        missed.slots[missed.moves[2 * i]] = missed.moves[2 * i + 1];
}

/// Does the product's fetch if this block is in the first row, which then has no other job.
QUERN_DEVICE bool fetches_instead(const Matvec& product, int blocks) {
    if (!product.fetches() || block_y() > 0) return false;
    await_dependencies();
    fetch_part(product.fetched, product.missed, blocks);
    return true;
}

}  // namespace quern::gpu::kernels
