#include "engine/scheduler.h"

#include <algorithm>

#include "base/fail.h"

namespace quern {
namespace {

/// While prompts are being prefilled, streams decode for this share of the time that those take.
constexpr double decoding_share = 0.25;
constexpr int32_t snapshot_interval = 8192;
/// A snapshot this close to another saves less than the cut in the batch costs.
constexpr int32_t least_snapshot_gap = 32;

int32_t message_at(const Request& request, int32_t position) {
    const auto after = std::partition_point(request.origins.begin(), request.origins.end(),
                                            [&](MessageOrigin origin) { return origin.position <= position; });
    return after == request.origins.begin() ? -1 : std::prev(after)->message;
}

}  // namespace

Scheduler::Scheduler(Executor& executor, KvStore& store, PrefixCache& cache, Decoder& decoder)
    : executor_(executor),
      store_(store),
      cache_(cache),
      decoder_(decoder),
      shared_step_rows_(
          std::min(executor.capacity().prompt_rows, std::max(32, executor.device().info().preferred_prompt_rows / 8))),
      slots_(executor.capacity().slots),
      last_tokens_(slots_.size()) {}

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
    const auto yield = [](const auto& other) { other->cancelled = other->cancelled || other->request.idle; };
    if (!sequence->request.idle) {
        std::for_each(running_.begin(), running_.end(), yield);
        std::for_each(waiting_.begin(), waiting_.end(), yield);
    }
    waiting_.push_back(std::move(sequence));
}

void Scheduler::advance() {
    const auto sweep = [&] {
        std::erase_if(running_, [](const auto& sequence) { return sequence->slot < 0; });
        std::erase_if(waiting_, [](const auto& sequence) { return sequence->finished; });
    };
    try {
        retire_cancelled();
        sweep();
        admit();
        sweep();
        const auto decoding = std::count_if(running_.begin(), running_.end(), [](auto& s) { return s->decoding(); });
        if (decoding > 0 && (decoding == std::ssize(running_) || decoding_due_ > 0)) {
            decode_step();
        } else if (!running_.empty()) {
            prefill_step(decoding > 0);
        }
        totals_.failure.clear();
    } catch (const std::exception& error) {
        totals_.failure = error.what();
        for (const auto& sequence : running_) finish(*sequence, Finish::Reason::failed, error.what());
        for (const auto& sequence : waiting_) finish(*sequence, Finish::Reason::failed, error.what());
    }
    sweep();
}

void Scheduler::retire_cancelled() {
    const auto retire = [&](const auto& sequence) {
        if (sequence->cancelled && !sequence->awaits_masks()) finish(*sequence, Finish::Reason::cancelled);
    };
    std::for_each(running_.begin(), running_.end(), retire);
    std::for_each(waiting_.begin(), waiting_.end(), retire);
}

void Scheduler::admit() {
    for (auto next = waiting_.begin(); next != waiting_.end() && running_.size() < slots_.size();) {
        Sequence& sequence = **next;
        if (sequence.request.idle && !running_.empty()) {
            ++next;
            continue;
        }
        // Nobody overtakes, or a long prompt could wait for ever.
        if (!start(sequence)) return;
        running_.push_back(*next);
        next = waiting_.erase(next);
        if (sequence.remaining() == 0) finish(sequence, Finish::Reason::max_tokens);
    }
}

bool Scheduler::start(Sequence& sequence) {
    const Request& request = sequence.request;
    const auto is_free = [](const SlotStatus& slot) { return slot.request == RequestId::none; };
    const auto slot = static_cast<int32_t>(std::find_if(slots_.begin(), slots_.end(), is_free) - slots_.begin());
    const bool reads_cache = cache_.enabled() && request.reads_cache && request.pooling == Pooling::none;
    const int32_t limit = reads_cache ? sequence.size() - (sequence.samples() ? 1 : 0) : 0;
    const auto now = Clock::now();
    // A spare page for each that runs keeps a newcomer from being preempted at once.
    auto resumption = cache_.resume(sequence.tokens, limit, slot, static_cast<int32_t>(running_.size()));
    if (!resumption) return false;

    sequence.slot = slot;
    sequence.computed = resumption->computed;
    sequence.pages = std::move(resumption->pages);
    slots_[slot] = {sequence.id, sequence.prompt_size()};
    store_.map_pages(slot, 0, sequence.pages);
    executor_.set_images(slot, request.images);
    decoder_.speculator().resume(sequence);
    // A prompt that was preempted still needs the snapshots ahead of it.
    if (sequence.timings.generated_tokens == 0) plan_snapshots(sequence, resumption->divergence);
    if (std::exchange(sequence.started, true)) return true;

    Timings& timings = sequence.timings;
    timings.queue_seconds = std::chrono::duration<double>(now - std::exchange(sequence.phase_start, now)).count();
    timings.cached_tokens = sequence.computed;
    timings.cache_miss = reads_cache ? resumption->miss : CacheMiss{CacheMiss::Reason::disabled, 0};
    if (timings.cache_miss) timings.cache_miss->message = message_at(request, timings.cache_miss->position);
    sequence.listener(Progress{sequence.size(), sequence.computed, sequence.computed, 0});
    return true;
}

void Scheduler::plan_snapshots(Sequence& sequence, int32_t divergence) const {
    const Request& request = sequence.request;
    if (!cache_.enabled() || !cache_.needs_snapshots() || !request.extends_cache) return;
    auto& points = sequence.snapshot_points;
    const auto add = [&](int32_t position, SnapshotKind kind, int32_t gap) {
        const auto next = points.lower_bound(position - gap + 1);
        const bool crowded = next != points.end() && next->first < position + gap;
        if (!crowded && position >= sequence.computed + gap && position < sequence.size())
            points.emplace(position, kind);
    };
    int32_t reply = sequence.size() - 1;
    for (const Boundary& boundary : request.boundaries) {
        if (boundary.kind == Boundary::Kind::reply) reply = boundary.position;
    }
    if (sequence.samples()) add(reply, SnapshotKind::reply, 1);
    for (const Boundary& boundary : request.boundaries) {
        if (boundary.kind != Boundary::Kind::system_end || boundary.position < least_snapshot_gap) continue;
        add(boundary.position, SnapshotKind::system_end, 1);
    }
    add(divergence, SnapshotKind::divergence, least_snapshot_gap);
    // An edit changes a whole turn, so a turn's start is the best place for a snapshot, if one is near.
    const int32_t batch = executor_.capacity().prompt_rows;
    for (auto boundary = request.boundaries.rbegin(); boundary != request.boundaries.rend(); ++boundary) {
        const int32_t gap = std::max(batch, (sequence.size() - boundary->position) / 4);
        if (boundary->kind == Boundary::Kind::turn) add(boundary->position, SnapshotKind::interval, gap);
    }
    for (int32_t position = sequence.computed; position < sequence.size(); position += snapshot_interval) {
        add(position, SnapshotKind::interval, snapshot_interval / 2);
    }
}

void Scheduler::grow(Sequence& sequence) {
    if (sequence.computed < std::ssize(sequence.pages) * page_tokens) return;
    for (auto youngest = running_.rbegin(); cache_.tiers().lendable() == 0; ++youngest) {
        if ((*youngest)->slot >= 0) preempt(**youngest);
        if (sequence.slot < 0) return;
    }
    add_page(sequence);
}

void Scheduler::add_page(Sequence& sequence) {
    sequence.pages.push_back(cache_.tiers().lend_new());
    store_.map_pages(sequence.slot, static_cast<int32_t>(sequence.pages.size()) - 1, {&sequence.pages.back(), 1});
}

int32_t Scheduler::room_ahead(Sequence& sequence, int32_t rows) {
    // The token after the last draft must fit the context too.
    rows = std::min(rows, executor_.capacity().context - sequence.size() - 1);
    const auto room = [&] { return static_cast<int32_t>(sequence.pages.size()) * page_tokens - sequence.size(); };
    // Drafts never take a page that another sequence may need for its next token.
    if (room() < rows && cache_.tiers().lendable() >= std::ssize(running_)) add_page(sequence);
    return std::max(0, std::min(rows, room()));
}

void Scheduler::preempt(Sequence& sequence) {
    snapshot(sequence, SnapshotKind::interval);
    vacate(sequence);
    sequence.snapshot_points.clear();
    sequence.embedding.clear();
    waiting_.push_front(*std::find_if(running_.begin(), running_.end(), [&](auto& s) { return s.get() == &sequence; }));
    ++totals_.preemptions;
}

bool Scheduler::is_ready_to_decode(Sequence& sequence) {
    if (sequence.prepared.valid()) return !sequence.awaits_masks();
    if (running_.size() == 1 || !sequence.mask_pace.is_slow() || !sequence.sampler.needs_mask()) return true;
    decoder_.prepare_ahead(sequence);
    // Most of its masks may still be quick, and missing a step would cost it far more than this.
    return !sequence.awaits_masks(std::chrono::microseconds(250));
}

void Scheduler::decode_step() {
    const auto start = Clock::now();
    const auto decodes = [](const Sequence& sequence) { return sequence.slot >= 0 && sequence.decoding(); };
    for (const auto& sequence : running_) {
        if (decodes(*sequence)) grow(*sequence);
    }
    std::vector<Sequence*> ready;
    const Sequence* late = nullptr;
    for (const auto& sequence : running_) {
        if (!decodes(*sequence)) continue;
        if (is_ready_to_decode(*sequence)) {
            ready.push_back(sequence.get());
        } else {
            late = sequence.get();
        }
    }
    // A short wait keeps the engine's thread from spinning, and lets new requests in.
    if (ready.empty() && late != nullptr) late->awaits_masks(std::chrono::milliseconds(1));
    for (size_t first = 0; first < ready.size(); first += max_generated_rows) {
        Round round;
        for (Sequence* sequence :
             std::span(ready).subspan(first, std::min<size_t>(ready.size() - first, max_generated_rows)))
            round.members.push_back({sequence, room_ahead(*sequence, decoder_.speculator().reach())});
        decoder_.decode(round);
        ++totals_.steps;
        finish_ended(round);
    }
    decoding_due_ = ready.empty() ? 0 : std::max(0.0, decoding_due_ - seconds_since(start));
}

std::vector<PrefillChunk> Scheduler::choose_chunks(std::span<Sequence* const> prefilling, bool shared) const {
    int32_t room = shared || prefilling.front()->request.idle ? shared_step_rows_ : executor_.capacity().prompt_rows;
    int32_t outputs = 0;
    std::vector<PrefillChunk> chunks;
    for (Sequence* sequence : prefilling) {
        if (room == 0 || outputs == max_generated_rows) break;
        if (sequence->request.pooling != Pooling::none) continue;
        const auto& points = sequence->snapshot_points;
        const int32_t stop = points.empty() ? sequence->size() : points.begin()->first;
        chunks.push_back({sequence, std::min(room, stop - sequence->computed)});
        room -= chunks.back().rows;
        if (chunks.back().samples()) ++outputs;
    }
    return chunks;
}

void Scheduler::prefill_step(bool shared) {
    const auto start = Clock::now();
    std::vector<Sequence*> prefilling;
    for (const auto& sequence : running_) {
        if (!sequence->decoding()) prefilling.push_back(sequence.get());
    }
    // Short prompts go first, so that a title request does not wait for a whole repository.
    std::stable_sort(prefilling.begin(), prefilling.end(),
                     [](auto* a, auto* b) { return a->remaining() < b->remaining(); });
    ++totals_.steps;
    if (Sequence& first = *prefilling.front(); first.request.pooling != Pooling::none) {
        decoder_.embed(first);
        after_prefill(first);
    } else {
        const std::vector<PrefillChunk> chunks = choose_chunks(prefilling, shared);
        std::vector<Sequence*> without_token;
        for (const PrefillChunk& chunk : chunks) {
            if (!chunk.samples()) without_token.push_back(chunk.sequence);
        }
        const Round round = decoder_.prefill(chunks);
        const auto goes_on = [](const Sequence* sequence) { return sequence->remaining() > 0; };
        // Sampling has waited for the step. Otherwise the next may be queued behind it, if nothing needs its time.
        if (round.members.empty())
            !shared&& std::ranges::all_of(without_token, goes_on) ? executor_.keep_pace() : executor_.finish();
        finish_ended(round);
        for (Sequence* sequence : without_token) after_prefill(*sequence);
    }
    decoding_due_ = decoding_share * seconds_since(start);
}

void Scheduler::after_prefill(Sequence& sequence) {
    if (const auto point = sequence.snapshot_points.extract(sequence.computed)) snapshot(sequence, point.mapped());
    if (sequence.timings.generated_tokens > 0) return;
    sequence.listener(Progress{sequence.size(), sequence.timings.cached_tokens, sequence.computed,
                               seconds_since(sequence.phase_start)});
    if (sequence.remaining() == 0) finish(sequence, Finish::Reason::max_tokens);
}

void Scheduler::finish_ended(const Round& round) {
    for (const Round::Member& member : round.members) {
        if (member.corrupt) cache_.forget(member.sequence->tokens);
        if (member.ending) finish(*member.sequence, *member.ending, member.error);
    }
}

void Scheduler::snapshot(Sequence& sequence, SnapshotKind kind) {
    if (!sequence.request.extends_cache) return;
    decoder_.speculator().before_snapshot(sequence);
    cache_.store(std::span(sequence.tokens).first(sequence.computed), sequence.history.without_gaps(sequence.pages),
                 sequence.slot, kind);
}

void Scheduler::vacate(Sequence& sequence) {
    slots_[sequence.slot] = {RequestId::none, sequence.prompt_size(), sequence.computed,
                             sequence.timings.generated_tokens};
    cache_.tiers().take_back(sequence.pages);
    sequence.pages.clear();
    executor_.set_images(sequence.slot, {});
    sequence.slot = -1;
}

void Scheduler::finish(Sequence& sequence, Finish::Reason reason, std::string error) {
    if (sequence.finished) return;
    // This may throw, and the sequence must then still be there to be failed.
    if (sequence.slot >= 0 && reason != Finish::Reason::failed) snapshot(sequence, SnapshotKind::end);
    sequence.finished = true;
    Timings& timings = sequence.timings;
    if (sequence.started && timings.generated_tokens == 0) timings.prompt_seconds = seconds_since(sequence.phase_start);
    if (sequence.slot >= 0) {
        if (!sequence.request.idle) {
            last_tokens_[sequence.slot].assign(sequence.tokens.begin(), sequence.tokens.begin() + sequence.computed);
        }
        vacate(sequence);
    }
    if (!sequence.request.idle) {
        totals_.prompt_tokens += timings.prompt_tokens;
        totals_.cached_tokens += timings.cached_tokens;
        totals_.generated_tokens += timings.generated_tokens;
        totals_.drafted_tokens += timings.drafted_tokens;
        totals_.accepted_drafts += timings.accepted_drafts;
        totals_.prompt_seconds += timings.prompt_seconds;
        totals_.generation_seconds += timings.generation_seconds;
        totals_.longest_sequence = std::max(totals_.longest_sequence, sequence.computed);
    }
    std::exchange(sequence.listener, {})(Finish{reason, std::move(error), timings, std::move(sequence.embedding)});
}

EngineStats Scheduler::stats() const {
    EngineStats stats = totals_;
    const auto is_real = [](const auto& sequence) { return !sequence->request.idle && !sequence->finished; };
    stats.running = static_cast<int32_t>(std::count_if(running_.begin(), running_.end(), is_real));
    stats.waiting = static_cast<int32_t>(std::count_if(waiting_.begin(), waiting_.end(), is_real));
    const CacheTiers& tiers = cache_.tiers();
    stats.used_tokens = tiers.used_pages() * page_tokens;
    stats.snapshots = tiers.device_snapshots();
    stats.host_cache_bytes = tiers.host_bytes();
    stats.disk_cache_bytes = tiers.disk() != nullptr ? tiers.disk()->bytes() : 0;
    stats.slots = slots_;
    if (const ImageEncoder* encoder = executor_.image_encoder()) stats.encoded_images = encoder->encoded_images();
    for (const auto& sequence : running_) {
        if (sequence->slot < 0) continue;
        const RequestId shown = sequence->request.idle ? RequestId::none : sequence->id;
        stats.slots[sequence->slot] = {shown, sequence->prompt_size(), sequence->computed,
                                       sequence->timings.generated_tokens};
    }
    return stats;
}

std::vector<int32_t>& Scheduler::last_tokens(int32_t slot) {
    if (slot < 0 || slot >= std::ssize(slots_))
        fail("there is no slot {}: ids run from 0 to {}", slot, slots_.size() - 1);
    return last_tokens_[slot];
}

}  // namespace quern
