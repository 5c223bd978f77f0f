// The launches of expert_lookup.comp and expert_copy.comp.

#include "backends/gpu/expert_cache_args.h"
#include "backends/vulkan/queue.h"

namespace quern::gpu {

Launch look_up_experts(const ExpertLookup& lookup) {
    return launch("look_up_experts",
                  {Shader::expert_lookup,
                   256,
                   {lookup.experts, lookup.choices.used, lookup.counts_hits(), lookup.expert_block_count == 0}},
                  Arguments(lookup.batch.counts, lookup.choices.table, lookup.header, lookup.slots, lookup.keys,
                            lookup.uses, lookup.moves, lookup.slot_choices, lookup.expert_blocks,
                            lookup.expert_block_count, lookup.slot_count, lookup.first_key, lookup.using_rows),
                  {1});
}

Launch copy_experts(const ExpertCopy& copy, const DeviceTraits& traits) {
    // A byte takes as long to cross a slow bus as a card takes over about so many operations.
    constexpr double work_of_a_fetched_byte = 2000;
    const bool fetches = copy.fetches();
    std::array<const std::byte*, op::ExpertCache::part_count> sources{};
    std::array<std::byte*, op::ExpertCache::part_count> destinations{};
    std::array<int32_t, op::ExpertCache::part_count> bytes{};
    double work = 0;
    for (size_t i = 0; i < sources.size(); ++i) {
        sources[i] = copy.parts[i].source;
        destinations[i] = copy.parts[i].destination;
        bytes[i] = copy.parts[i].bytes;
        work += fetches ? work_of_a_fetched_byte * bytes[i] * copy.experts : 0;
    }
    return launch(copy.name(), {Shader::expert_copy, 256, {fetches}},
                  Arguments(sources, destinations, fetches ? copy.missed.slots : copy.slots, copy.missed.moves,
                            copy.missed.count, bytes, copy.experts),
                  {traits.multiprocessors, copy.part_count}, work);
}

}  // namespace quern::gpu
