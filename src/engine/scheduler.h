#pragma once

#include <exception>
#include <span>
#include <string>
#include <vector>

#include "engine/admission.h"
#include "engine/turns.h"

namespace quern {

/// The policy of continuous batching: who runs, and with how many rows. It has no thread of its own.
///
/// Whatever throws, be it the device, an allocation or a listener, fails the requests that it concerned and no others.
class Scheduler {
public:
    Scheduler(Executor& executor, PrefixCache& cache, Decoder& decoder, TimeSource time = Clock::now);

    /// Takes them all out of the list.
    void add(Sequences& arrivals) noexcept;
    bool has_work() const { return !running_.empty() || !waiting_.empty(); }
    /// Ends what was cancelled, admits what fits and runs one step. Returns false if all are waiting for the cache.
    bool advance() noexcept;
    /// How long the cache may keep the engine's thread before the next step.
    double transfer_seconds() const;

    EngineStats stats() const;
    /// The tokens that the slot held when its last request ended.
    std::vector<int32_t>& last_tokens(int32_t slot);

private:
    /// If `action` throws, the sequences fail.
    void attempt(std::span<Sequence* const> involved, const auto& action) noexcept;
    void attempt(Sequence& sequence, const auto& action) noexcept;
    /// Removes what has finished, and puts what has lost its slot at the head of the queue.
    void sweep() noexcept;

    void retire_cancelled();
    void admit();
    /// Returns whether any restoration got further.
    bool restore();
    /// Gives the sequence a page for its next row. That may preempt others, or itself.
    void grow(Sequence& sequence);
    /// Gives it what pages are to spare for up to `rows` more, and returns how many it has room for.
    int32_t room_ahead(Sequence& sequence, int32_t rows);
    void preempt(Sequence& sequence);
    void add_page(Sequence& sequence);

    int32_t count_streams() const;
    /// Whether it can join a decode step without keeping the others waiting for its grammar.
    bool is_ready_to_decode(Sequence& sequence);
    void decode_step();
    void prefill_step();
    /// Fills `chunks_` and `in_step_` from the prompts in `candidates_`.
    void choose_chunks(int32_t room);
    void run_chunks(bool is_alone);
    void after_prefill(Sequence& sequence);
    void finish_ended(const Round& round);

    void vacate(Sequence& sequence) noexcept;
    void finish(Sequence& sequence, Finish::Reason reason, std::string error = {}) noexcept;

    Executor& executor_;
    PrefixCache& cache_;
    Decoder& decoder_;
    TimeSource time_;
    Admission admission_;
    Turns turns_;
    Sequences waiting_;
    Sequences running_;  ///< oldest first
    std::vector<SlotStatus> slots_;
    std::vector<std::vector<int32_t>> last_tokens_;
    // For the current step. Each has room for all slots, so that choosing a step cannot fail.
    std::vector<Sequence*> candidates_;
    std::vector<Sequence*> in_step_;
    std::vector<PrefillChunk> chunks_;
    double last_step_seconds_ = 0;
    Clock::time_point last_reply_;  ///< when it ended
    EngineStats totals_;
};

}  // namespace quern
