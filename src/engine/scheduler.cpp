#include "engine/scheduler.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/fail.h"
#include "engine/failure.h"
#include "engine/snapshot_points.h"

namespace quern {
namespace {

/// Between two steps, the cache's copies may take this share of the last one's time, or else the least.
constexpr double transfer_share = 0.25;
constexpr double least_transfer_seconds = 0.002;
/// A step cannot be interrupted. An agent's next request often follows at once, and would wait for an idle request's
/// pass over the weights before making its own.
constexpr double quiet_seconds_before_idle_work = 0.02;

/// The fewest rows of a prefill step that must not keep others waiting long.
int32_t short_step_rows(Executor& executor) {
    return std::min(executor.capacity().prompt_rows, std::max(32, executor.device().info().preferred_prompt_rows / 8));
}

/// The first of these streams, as many as fit one decode step.
std::span<Sequence* const> one_batch_of(std::span<Sequence* const> streams) {
    size_t count = 0;
    for (int32_t rows = 0; count < streams.size(); ++count) {
        rows += streams[count]->remaining();
        if (rows > max_generated_rows) break;
    }
    return streams.first(count);
}

/// The first that is not computed yet, or null.
const PromptImage* next_image(const Sequence& sequence) {
    const std::vector<PromptImage>& images = sequence.request.images;
    const auto next = std::ranges::upper_bound(images, sequence.computed, {}, &PromptImage::end);
    return next == images.end() ? nullptr : &*next;
}

/// All rows of the image at which the sequence stands. A snapshot that was planned within it moves to its end.
PrefillChunk whole_image_chunk(Sequence& sequence, const PromptImage& image) {
    auto& points = sequence.snapshot_points;
    while (!points.empty() && points.begin()->first < image.end())
        points.emplace(image.end(), points.extract(points.begin()).mapped());
    return {&sequence, image.end() - sequence.computed};
}

}  // namespace

Scheduler::Scheduler(Executor& executor, PrefixCache& cache, Decoder& decoder, TimeSource time)
    : executor_(executor),
      cache_(cache),
      decoder_(decoder),
      time_(std::move(time)),
      admission_(executor, cache, decoder),
      turns_(executor.capacity().prompt_rows, short_step_rows(executor)),
      slots_(executor.capacity().slots),
      last_tokens_(slots_.size()) {
    candidates_.reserve(slots_.size());
    in_step_.reserve(slots_.size());
    chunks_.reserve(slots_.size());
}

void Scheduler::attempt(std::span<Sequence* const> involved, const auto& action) noexcept {
    try {
        action();
    } catch (const std::exception& error) {
        totals_.failure = describe_failure(error);
        for (Sequence* sequence : involved) finish(*sequence, Finish::Reason::failed, describe_failure(error));
    }
}

void Scheduler::attempt(Sequence& sequence, const auto& action) noexcept {
    attempt(std::array{&sequence}, action);
}

void Scheduler::add(Sequences& arrivals) noexcept {
    if (std::any_of(arrivals.begin(), arrivals.end(), [](const auto& sequence) { return !sequence->request.idle; })) {
        for (const Sequences* queue : {&running_, &waiting_, &arrivals}) {
            for (const auto& sequence : *queue) {
                if (sequence->request.idle) sequence->cancelled = true;
            }
        }
    }
    waiting_.splice(waiting_.end(), arrivals);
}

void Scheduler::sweep() noexcept {
    const auto head = waiting_.begin();
    for (auto next = running_.begin(); next != running_.end();) {
        if (const auto sequence = next++; (*sequence)->slot < 0) waiting_.splice(head, running_, sequence);
    }
    waiting_.remove_if([](const auto& sequence) { return sequence->finished; });
}

bool Scheduler::advance() noexcept {
    retire_cancelled();
    sweep();
    admit();
    const bool has_restored = restore();
    sweep();
    const bool has_streams = count_streams() > 0;
    const bool has_prompts = std::any_of(running_.begin(), running_.end(), [](auto& s) { return s->prefilling(); });
    const auto start = Clock::now();
    if (has_streams && (!has_prompts || turns_.is_decoding_due())) {
        decode_step();
    } else if (has_prompts) {
        prefill_step();
    }
    if (!has_prompts || running_.empty()) turns_.reset();
    last_step_seconds_ = seconds_since(start);
    sweep();
    return has_restored || has_streams || has_prompts || !has_work();
}

double Scheduler::transfer_seconds() const {
    return std::max(least_transfer_seconds, transfer_share * last_step_seconds_);
}

void Scheduler::retire_cancelled() {
    const auto retire = [&](const auto& sequence) {
        if (sequence->cancelled && !sequence->awaits_masks()) finish(*sequence, Finish::Reason::cancelled);
    };
    std::for_each(running_.begin(), running_.end(), retire);
    std::for_each(waiting_.begin(), waiting_.end(), retire);
}

void Scheduler::admit() {
    using enum Admission::Outcome;
    // A slot is kept for each follower, so that waiting for a prefix does not cost it its place.
    size_t followers = 0;
    for (auto next = waiting_.begin(); next != waiting_.end() && running_.size() + followers < slots_.size();) {
        const auto place = next++;
        Sequence& sequence = **place;
        if (sequence.request.idle && (!running_.empty() || seconds_since(last_reply_) < quiet_seconds_before_idle_work))
            continue;
        const auto is_free = [](const SlotStatus& status) { return status.request == RequestId::none; };
        const auto slot = static_cast<int32_t>(std::find_if(slots_.begin(), slots_.end(), is_free) - slots_.begin());
        Admission::Outcome outcome = admitted;
        attempt(sequence, [&] { outcome = admission_.admit(sequence, slot, running_); });
        if (sequence.finished) continue;
        // Nobody overtakes, or a long prompt could wait for ever.
        if (outcome == lacks_room) return;
        if (outcome == follows) {
            ++followers;
            continue;
        }
        slots_[slot] = {sequence.id, sequence.prompt_size()};
        running_.splice(running_.end(), waiting_, place);
    }
}

bool Scheduler::restore() {
    using enum Restoration::Status;
    const auto deadline = Clock::now() + duration_of(transfer_seconds());
    bool has_advanced = false;
    for (const auto& sequence : running_) {
        if (!sequence->restoration) continue;
        attempt(*sequence, [&] {
            const Restoration::Status status = sequence->restoration->advance(deadline);
            has_advanced = has_advanced || status != waiting;
            if (status == lost) vacate(*sequence);
            if (status != done) return;
            admission_.start(*sequence);
            if (sequence->remaining() == 0) finish(*sequence, Finish::Reason::max_tokens);
        });
    }
    return has_advanced;
}

void Scheduler::grow(Sequence& sequence) {
    if (sequence.size() <= std::ssize(sequence.pages) * page_tokens) return;
    for (auto youngest = running_.rbegin(); cache_.tiers().lendable() == 0; ++youngest) {
        if ((*youngest)->slot >= 0) preempt(**youngest);
        if (sequence.slot < 0) return;
    }
    add_page(sequence);
}

void Scheduler::add_page(Sequence& sequence) {
    PageSet& page = sequence.pages.emplace_back();
    page = cache_.tiers().lend_new();
    cache_.tiers().store().map_pages(sequence.slot, static_cast<int32_t>(sequence.pages.size()) - 1, {&page, 1});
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
    attempt(sequence, [&] {
        admission_.store(sequence, SnapshotKind::interval);
        vacate(sequence);
        sequence.embedding.clear();
        ++totals_.preemptions;
    });
}

int32_t Scheduler::count_streams() const {
    return static_cast<int32_t>(std::count_if(running_.begin(), running_.end(), [](auto& s) { return s->decoding(); }));
}

bool Scheduler::is_ready_to_decode(Sequence& sequence) {
    if (sequence.prepared.valid()) return !sequence.awaits_masks();
    if (running_.size() == 1 || !sequence.mask_pace.is_slow() || !sequence.sampler.needs_mask()) return true;
    decoder_.prepare_ahead(sequence);
    // Most of its masks may still be quick, and missing a step would cost it far more than this.
    return !sequence.awaits_masks(std::chrono::microseconds(250));
}

void Scheduler::decode_step() {
    const auto start = time_();
    const size_t recordings = executor_.recordings();
    for (const auto& sequence : running_) {
        if (sequence->decoding()) attempt(*sequence, [&] { grow(*sequence); });
    }
    candidates_.clear();
    const Sequence* late = nullptr;
    for (const auto& sequence : running_) {
        if (!sequence->decoding()) continue;
        attempt(*sequence, [&] {
            if (is_ready_to_decode(*sequence)) {
                candidates_.push_back(sequence.get());
            } else {
                late = sequence.get();
            }
        });
    }
    // A short wait keeps the engine's thread from spinning, and lets new requests in.
    if (candidates_.empty() && late != nullptr) late->awaits_masks(poll_interval);
    for (std::span<Sequence* const> rest = candidates_; !rest.empty();) {
        const auto members = one_batch_of(rest);
        rest = rest.subspan(members.size());
        attempt(members, [&] {
            Round round;
            for (Sequence* sequence : members)
                round.members.push_back({sequence, room_ahead(*sequence, decoder_.speculator().reach())});
            decoder_.decode(round);
            ++totals_.steps;
            totals_.failure.clear();
            finish_ended(round);
        });
    }
    if (candidates_.empty()) {
        turns_.forgo_decoding();
    } else if (executor_.recordings() == recordings) {
        // Streams do not pay for recording a new shape, which can take as long as hundreds of steps.
        turns_.charge_decode(seconds_between(start, time_()));
    }
}

void Scheduler::choose_chunks(int32_t room) {
    chunks_.clear();
    in_step_.clear();
    int32_t outputs = 0;
    for (Sequence* sequence : candidates_) {
        // An embedding has a step to itself, and so has an image whose cells see each other.
        const PromptImage* image = executor_.networks().takes_images_whole ? next_image(*sequence) : nullptr;
        const bool is_at_image = image != nullptr && image->position <= sequence->computed;
        const bool embeds = sequence->request.pooling != Pooling::none;
        if ((embeds || is_at_image) && !chunks_.empty()) continue;
        if (is_at_image) {
            chunks_.push_back(whole_image_chunk(*sequence, *image));
            in_step_.push_back(sequence);
            return;
        }
        if (image != nullptr) room = std::min(room, image->position - sequence->computed);
        chunks_.push_back(next_chunk(*sequence, embeds ? std::min(room, executor_.capacity().hidden_rows()) : room));
        in_step_.push_back(sequence);
        room -= chunks_.back().rows;
        if (chunks_.back().samples()) ++outputs;
        if (embeds || room == 0 || outputs == max_generated_rows) return;
    }
}

void Scheduler::run_chunks(bool is_alone) {
    Round round;
    if (in_step_.front()->request.pooling != Pooling::none) {
        decoder_.embed(chunks_.front());
    } else {
        round = decoder_.prefill(chunks_);
        const auto goes_on = [](const Sequence* sequence) { return sequence->remaining() > 0; };
        // Sampling has waited for the step. Otherwise the next may be queued behind it, if nothing needs its time.
        if (round.members.empty())
            is_alone&& std::ranges::all_of(in_step_, goes_on) ? executor_.keep_pace() : executor_.finish();
    }
    ++totals_.steps;
    totals_.failure.clear();
    finish_ended(round);
    for (Sequence* sequence : in_step_) {
        if (!sequence->finished) attempt(*sequence, [&] { after_prefill(*sequence); });
    }
}

void Scheduler::prefill_step() {
    const auto start = time_();
    const size_t recordings = executor_.recordings();
    candidates_.clear();
    for (const auto& sequence : running_) {
        if (sequence->prefilling()) candidates_.push_back(sequence.get());
    }
    Turns::order(candidates_);
    const auto prompts = static_cast<int32_t>(candidates_.size());
    const int32_t streams = count_streams();
    const int32_t room = candidates_.front()->request.idle ? turns_.short_rows() : turns_.step_rows(prompts, streams);
    choose_chunks(room);
    attempt(in_step_, [&] { run_chunks(streams == 0); });

    const double seconds = seconds_between(start, time_());
    turns_.charge_prefill(candidates_, chunks_, count_streams(), seconds);
    int32_t rows = 0;
    for (const PrefillChunk& chunk : chunks_) rows += chunk.rows;
    if (streams > 0 && rows == room && executor_.recordings() == recordings)
        turns_.time_short_step(prompts, rows, seconds);
}

void Scheduler::after_prefill(Sequence& sequence) {
    if (const auto point = sequence.snapshot_points.extract(sequence.computed))
        admission_.store(sequence, point.mapped());
    if (sequence.timings.generated_tokens > 0) return;
    sequence.listener(Progress{sequence.size(), sequence.timings.cached_tokens, sequence.computed,
                               seconds_since(sequence.phase_start)});
    if (sequence.remaining() == 0) finish(sequence, Finish::Reason::max_tokens);
}

void Scheduler::finish_ended(const Round& round) {
    for (const Round::Member& member : round.members) {
        if (member.corrupt) cache_.discard(member.sequence->tokens);
        if (member.ending) finish(*member.sequence, *member.ending, member.error);
    }
}

void Scheduler::vacate(Sequence& sequence) noexcept {
    if (sequence.restoration) sequence.computed = 0;
    slots_[sequence.slot] = {RequestId::none, sequence.prompt_size(), sequence.computed,
                             sequence.timings.generated_tokens};
    sequence.restoration.reset();
    cache_.tiers().take_back(sequence.pages);
    sequence.pages.clear();
    sequence.snapshot_points.clear();
    executor_.set_images(sequence.slot, {});
    sequence.slot = -1;
}

void Scheduler::finish(Sequence& sequence, Finish::Reason reason, std::string error) noexcept {
    if (std::exchange(sequence.finished, true)) return;
    // This waits for a thread that may still be reading the tokens.
    sequence.prepared = {};
    try {
        if (reason != Finish::Reason::failed) admission_.store(sequence, SnapshotKind::end);
    } catch (const std::exception& failure) {
        reason = Finish::Reason::failed;
        error = describe_failure(failure);
    }
    Timings& timings = sequence.timings;
    if (sequence.started && timings.generated_tokens == 0) timings.prompt_seconds = seconds_since(sequence.phase_start);
    if (const int32_t slot = sequence.slot; slot >= 0) {
        vacate(sequence);
        sequence.tokens.resize(sequence.computed);
        if (!sequence.request.idle) last_tokens_[slot] = std::move(sequence.tokens);
    }
    if (!sequence.request.idle) {
        last_reply_ = Clock::now();
        totals_.prompt_tokens += timings.prompt_tokens;
        totals_.cached_tokens += timings.cached_tokens;
        totals_.generated_tokens += timings.generated_tokens;
        totals_.drafted_tokens += timings.drafted_tokens;
        totals_.accepted_drafts += timings.accepted_drafts;
        totals_.prompt_seconds += timings.prompt_seconds;
        totals_.generation_seconds += timings.generation_seconds;
        totals_.longest_sequence = std::max(totals_.longest_sequence, sequence.computed);
    }
    try {
        std::exchange(sequence.listener, {})(Finish{reason, std::move(error), timings, std::move(sequence.embedding)});
    } catch (const std::exception& failure) {
        warn_of("the end of a request could not be reported", failure);
    }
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
    stats.disk_cache_bytes = tiers.disk() != nullptr ? tiers.disk()->files().bytes() : 0;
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
