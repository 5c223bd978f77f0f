#pragma once

#include <span>

#include "backends/gpu/expert_recording.h"
#include "backends/gpu/operand_resolver.h"
#include "backends/gpu/transfers.h"

/// The two ways in which the experts of an op::ExpertCache reach their products: see device/expert_cache.h.
namespace quern::gpu {

CacheArgs cache_args(const op::Experts& op, const OperandResolver& operands);

struct CachedNetwork {
    /// As a stack of the cache's slots.
    Network network;
    /// In a small batch, the missed experts' down matrices cross the bus during the product before theirs.
    CopiedPart unfetched;
    MissedExperts missed;
};

/// Brings the batch's routed experts into the cache, but for what the result leaves to its caller. `lookup` is the
/// cache's, with its outputs.
CachedNetwork record_caching(const Runtime& runtime, Recording& recording, const ExpertsArgs& op,
                             const ExpertLookup& lookup);

/// Whether there is a cache, and the batch needs nearly every expert or many that are known. Its missing ones then need
/// not wait for the router, and can cross the bus while the device computes.
bool streams_past_cache(const ExpertsArgs& op);

/// Gathers `count` experts from `first` into one stack, from the cache and the host, and returns where the next launch
/// will find that. `matrix` counts through the routed network's gate, up and down, as far as it has them.
const std::byte* record_streaming(const Runtime& runtime, Recording& recording, const ExpertsArgs& op, size_t matrix,
                                  int32_t first, int32_t count);

/// Cuts these fetches down to the experts that the caches lack now, and to those that are known to be chosen. To learn
/// either, it waits for the device.
void leave_out_unwanted_experts(Transfers& transfers, std::span<Fetch> fetches);

}  // namespace quern::gpu
