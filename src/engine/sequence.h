#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <vector>

#include "engine/cache/entry.h"
#include "engine/drawing.h"
#include "engine/engine.h"
#include "engine/speculation/context_match.h"
#include "engine/speculation/draft_history.h"

namespace quern {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

/// A request from its submission to its Finish. Only `cancelled` is shared between threads.
struct Sequence {
    Sequence(RequestId own_id, Request own_request, Engine::Listener own_listener)
        : id(own_id), request(std::move(own_request)), listener(std::move(own_listener)), tokens(request.prompt) {}

    int32_t size() const { return static_cast<int32_t>(tokens.size()); }
    int32_t prompt_size() const { return static_cast<int32_t>(request.prompt.size()); }
    int32_t unread() const { return size() - held; }
    bool draws() const { return request.max_tokens != 0 && !request.idle && request.pooling == Pooling::none; }
    /// Whether its next row is a generated one.
    bool decoding() const { return draws() && unread() == 1; }

    RequestId id;
    Request request;
    Engine::Listener listener;
    std::atomic<bool> cancelled = false;
    Drawing drawing{request};

    std::vector<int32_t> tokens;  ///< the prompt, then what was generated
    int32_t held = 0;             ///< how many of them its slot and pages hold
    int32_t slot = -1;
    std::vector<int32_t> pages;
    /// Positions ahead at which a batch must end, for a snapshot.
    std::map<int32_t, SnapshotKind> cuts;
    std::vector<float> embedding;

    ContextMatch match;
    /// Of the network's first draft in a round, and of its later ones.
    std::array<Acceptance, 2> acceptance;
    DraftHistory history;

    bool started = false;
    bool finished = false;
    Timings timings;
    Clock::time_point phase_start = Clock::now();  ///< of waiting, then of the prompt, then of generating
};

}  // namespace quern
