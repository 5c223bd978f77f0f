#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/decoder.h"

namespace quern {

/// The policy of continuous batching: who runs, and with how many rows. It has no thread of its own.
class Scheduler {
public:
    Scheduler(Executor& executor, KvStore& store, PrefixCache& cache, Decoder& decoder);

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
    void plan_snapshots(Sequence& sequence, int32_t divergence) const;
    /// Gives the sequence a page for its next row. That may preempt others, or itself.
    void grow(Sequence& sequence);
    /// Gives it what pages are to spare for up to `rows` more, and returns how many it has room for.
    int32_t room_ahead(Sequence& sequence, int32_t rows);
    void preempt(Sequence& sequence);
    void add_page(Sequence& sequence);

    /// Whether it can join a decode step without keeping the others waiting for its grammar.
    bool is_ready_to_decode(Sequence& sequence);
    void decode_step();
    /// It is `shared` while other sequences decode.
    void prefill_step(bool shared);
    std::vector<PrefillChunk> choose_chunks(std::span<Sequence* const> prefilling, bool shared) const;
    void after_prefill(Sequence& sequence);
    void finish_ended(const Round& round);

    void snapshot(Sequence& sequence, SnapshotKind kind);
    void vacate(Sequence& sequence);
    void finish(Sequence& sequence, Finish::Reason reason, std::string error = {});

    Executor& executor_;
    KvStore& store_;
    PrefixCache& cache_;
    Decoder& decoder_;
    /// Rows of a prefill step that must not keep others waiting long.
    int32_t shared_step_rows_;
    std::deque<std::shared_ptr<Sequence>> waiting_;
    std::vector<std::shared_ptr<Sequence>> running_;  ///< oldest first
    std::vector<SlotStatus> slots_;
    std::vector<std::vector<int32_t>> last_tokens_;
    /// Seconds of decoding that are due before the next prefill step.
    double decoding_due_ = 0;
    EngineStats totals_;
};

}  // namespace quern
