#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <vector>

#include "engine/cache/entry.h"
#include "engine/engine.h"
#include "engine/mask_pace.h"
#include "engine/sampler.h"
#include "engine/speculation/context_match.h"
#include "engine/speculation/draft_history.h"

namespace quern {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

/// A request from its submission to its Finish. It belongs to the engine's thread, except where stated.
struct Sequence {
    Sequence(RequestId given_id, Request given_request, Engine::Listener given_listener)
        : id(given_id),
          request(std::move(given_request)),
          listener(std::move(given_listener)),
          tokens(request.prompt) {}

    int32_t size() const { return static_cast<int32_t>(tokens.size()); }
    int32_t prompt_size() const { return static_cast<int32_t>(request.prompt.size()); }
    int32_t remaining() const { return size() - computed; }
    bool samples() const { return request.max_tokens != 0 && !request.idle && request.pooling == Pooling::none; }
    /// Whether its next row is a generated one.
    bool decoding() const { return samples() && remaining() == 1; }
    /// Whether its masks are still being computed, after waiting this long for them.
    bool awaits_masks(std::chrono::microseconds patience = {}) const {
        return prepared.valid() && prepared.wait_for(patience) == std::future_status::timeout;
    }

    RequestId id;
    Request request;
    Engine::Listener listener;
    /// Any thread may set it.
    std::atomic<bool> cancelled = false;

    std::vector<int32_t> tokens;  ///< the prompt, then what was generated
    int32_t computed = 0;         ///< how many of them its slot and pages hold
    int32_t slot = -1;
    std::vector<PageSet> pages;
    /// Positions ahead at which a batch must end, for a snapshot.
    std::map<int32_t, SnapshotKind> snapshot_points;
    std::vector<float> embedding;

    ContextMatch match;
    /// Of the network's first draft in a round, and of its later ones.
    std::array<Acceptance, 2> acceptance;
    DraftHistory history;

    bool started = false;
    bool finished = false;
    Timings timings;
    Clock::time_point phase_start = Clock::now();  ///< of waiting, then of prefill, then of decode

    Sampler sampler{request};
    MaskPace mask_pace;
    /// While this is valid, another thread may use the two members above and read `tokens`. It comes last, since its
    /// destructor waits for that thread.
    std::future<Sampler::Prepared> prepared;
};

}  // namespace quern
