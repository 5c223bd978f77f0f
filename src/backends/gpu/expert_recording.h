#pragma once

#include "backends/gpu/expert_cache_args.h"
#include "backends/gpu/runtime.h"

namespace quern::gpu {

/// op::FeedForward, as kernels take it. The matrices of a stack are its first expert's.
struct Network {
    std::vector<PackedMatrix> gate_up;  ///< or up alone
    ActivationArgs activation;
    PackedMatrix down;
    const float* down_bias = nullptr;
};

/// op::ExpertCache, as kernels take it.
struct CacheArgs {
    /// Without its outputs. It has no slots if there is no cache.
    ExpertLookup lookup;
    std::byte* parts[op::ExpertCache::part_count] = {};

    bool present() const { return lookup.slot_count > 0; }
};

/// op::Experts, as kernels take it.
struct ExpertsArgs {
    Batch batch;
    InputRows input;
    ChoiceRange choices;
    int32_t count = 0;
    // If one of these is absent, it is a copy of the other.
    Network routed;
    Network shared;
    /// Whether the two differ only in their weights and their down biases, so that one launch can take both.
    bool alike = true;
    ResidualArgs residual;
    CacheArgs cache;
    const int32_t* chosen = nullptr;
};

void record_experts(Runtime& runtime, Recording& recording, const ExpertsArgs& experts);

}  // namespace quern::gpu
