// Chooses the kernel of attention, and the queries in its blocks.

#include "backends/gpu/kernels/attend.h"

#include <string>

#include "backends/gpu/attention_parts.h"
#include "backends/gpu/kernels/attend_wide.h"
#include "base/error.h"

namespace quern::gpu {
namespace {

using kernels::Attend;
using kernels::AttendWide;

template <class Kernel>
std::vector<Launch> launches_of(const AttentionArgs& attention, const DeviceTraits& traits) {
    constexpr bool plain = Kernel::Unit::kind == MatrixUnit::none;
    const char* name = plain ? "attend_plain" : attention.input.small_batch ? "attend_narrow" : "attend_wide";
    std::vector<Launch> launches;
    for (const QueryBlocks& blocks :
         cut_query_blocks(attention, Kernel::queries, plain, traits.most_work_in_launch * traits.multiprocessors)) {
        launches.push_back(launch(name, Kernel{attention, blocks.end},
                                  {attention.cache.heads, attention.splits, blocks.count}, Kernel::most_threads,
                                  sizeof(typename Kernel::Shared)));
    }
    return launches;
}

/// As many as shared memory has room for.
constexpr int most_queries(MatrixUnit unit, int head_size) {
    return head_size > 256 ? 32 : unit == MatrixUnit::mma ? 96 : 64;
}

template <class Unit, int head_size, bool in_integers>
std::vector<Launch> attend_in_fitting_blocks(const AttentionArgs& attention, const DeviceTraits& traits) {
    // Without a matrix unit, converting a tile costs little beside multiplying it, so one size of block serves.
    if constexpr (Unit::kind != MatrixUnit::none) {
        const int wanted = attention.queries_in_span();
        constexpr int most = most_queries(Unit::kind, head_size);
        // The smallest heads are those of small models and of vision, which have no use for a third size.
        if constexpr (head_size >= 128) {
            if (wanted > 16 && wanted <= most - 32)
                return launches_of<Attend<Unit, head_size, 32, in_integers>>(attention, traits);
        }
        if (wanted > 16) return launches_of<Attend<Unit, head_size, most, in_integers>>(attention, traits);
    }
    return launches_of<Attend<Unit, head_size, 16, in_integers>>(attention, traits);
}

template <int head_size>
std::vector<Launch> attend_heads(const AttentionArgs& attention, const DeviceTraits& traits) {
    return with_unit(traits, KernelFamily::attention, [&]<class Unit>(UnitTag<Unit>) {
        [[maybe_unused]] const bool long_prompt = !attention.input.small_batch && attention.queries_in_span() > 128;
        if constexpr (Unit::kind != MatrixUnit::none && kernels::has_wide_attention<Unit>(head_size)) {
            if (long_prompt) return launches_of<AttendWide<Unit, head_size>>(attention, traits);
        } else if constexpr (Unit::kind == MatrixUnit::dpas && head_size % 128 == 0 && head_size <= 256) {
            using Largest = Attend<Unit, head_size, 128>;
            if (long_prompt && static_cast<int>(sizeof(typename Largest::Shared)) <= traits.shared_bytes)
                return launches_of<Largest>(attention, traits);
        }
        // Every batch of generated rows chooses alike, so that a token gets the same bits in any of them. A long
        // prompt fills the largest blocks, where integers save nothing.
        if constexpr (has_integer_scores(Unit::kind, head_size)) {
            if (!long_prompt && kernels::suits_integer_scores(attention.cache.key_type))
                return attend_in_fitting_blocks<Unit, head_size, true>(attention, traits);
        }
        return attend_in_fitting_blocks<Unit, head_size, false>(attention, traits);
    });
}

}  // namespace

std::vector<Launch> attend(const AttentionArgs& attention, const DeviceTraits& traits) {
    switch (attention.cache.head_size) {
        case 64:
            return attend_heads<64>(attention, traits);
        case 96:
            return attend_heads<96>(attention, traits);
        case 128:
            return attend_heads<128>(attention, traits);
        case 256:
            return attend_heads<256>(attention, traits);
        case 512:
            return attend_heads<512>(attention, traits);
        default:
            throw Error("attention has no kernel for heads of " + std::to_string(attention.cache.head_size));
    }
}

}  // namespace quern::gpu
