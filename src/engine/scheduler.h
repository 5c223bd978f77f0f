#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/sequence.h"
#include "engine/speculation/speculator.h"

namespace quern {

/// Continuous batching: decides which rows each step holds. It has no thread of its own.
class Scheduler {
public:
    Scheduler(Runner& runner, PrefixCache& cache, const SpeculationSettings& speculation);

    void add(std::shared_ptr<Sequence> sequence);
    bool has_work() const { return !running_.empty() || !waiting_.empty(); }
    /// Ends what was cancelled, admits what fits and runs one step. If the device fails, so does all that runs.
    void advance();

    EngineStats stats() const;
    /// The tokens that the slot held when its last request ended.
    std::vector<int32_t>& last_tokens(int32_t slot);

private:
    void retire_cancelled();
    void admit();
    bool start(Sequence& sequence);
    void plan_cuts(Sequence& sequence, int32_t divergence) const;
    /// Gives the sequence a page for its next row. That may preempt others, or itself.
    void grow(Sequence& sequence);
    /// Gives it what pages are to spare for up to `rows` more, and returns how many it has room for.
    int32_t room_ahead(Sequence& sequence, int32_t rows);
    void preempt(Sequence& sequence);

    void decode_step();
    void prompt_step(bool shared);
    void embed_step(Sequence& sequence);
    void after_prompt_rows(Sequence& sequence);
    void decode_round(std::span<Sequence* const> sequences);
    /// Draws from the step that was submitted, for as long as each sequence's drafts were right.
    void draw(Round& round, Step& step);
    /// Returns why the sequence ends, if it does.
    std::optional<Finish::Reason> emit(Sequence& sequence, int32_t drawn, int32_t output);

    void snapshot(Sequence& sequence, SnapshotKind kind);
    void vacate(Sequence& sequence);
    void finish(Sequence& sequence, Finish::Reason reason, std::string error = {});

    Runner& runner_;
    PrefixCache& cache_;
    Speculator speculator_;
    /// Rows of a prompt step that must not keep others waiting long.
    int32_t polite_rows_;
    std::deque<std::shared_ptr<Sequence>> waiting_;
    std::vector<std::shared_ptr<Sequence>> running_;  ///< oldest first
    std::vector<SlotStatus> slots_;
    std::vector<std::vector<int32_t>> last_tokens_;
    /// Seconds of decoding that are due before the next prompt step.
    double decoding_due_ = 0;
    EngineStats totals_;
};

}  // namespace quern
