// The scheduler's steps that read prompts.

#include <algorithm>
#include "engine/scheduler.h"

namespace quern {
namespace {

/// While prompts are being read, streams decode for this share of the time that those take.
constexpr double decoding_share = 0.25;

std::span<const int32_t> next_tokens(const Sequence& sequence, int32_t count) {
    return std::span(sequence.tokens).subspan(sequence.held, count);
}

}  // namespace

void Scheduler::prompt_step(bool shared) {
    const auto start = Clock::now();
    std::vector<Sequence*> readers;
    for (const auto& sequence : running_) {
        if (!sequence->decoding()) readers.push_back(sequence.get());
    }
    // Short prompts go first, so that a title request does not wait for a whole repository.
    std::stable_sort(readers.begin(), readers.end(), [](auto* a, auto* b) { return a->unread() < b->unread(); });
    if (readers.front()->request.pooling != Pooling::none) {
        embed_step(*readers.front());
        decoding_due_ = decoding_share * seconds_since(start);
        return;
    }

    int32_t room = shared || readers.front()->request.idle ? polite_rows_ : runner_.capacity().prompt_rows;
    Step step{.kind = RowKind::prompt};
    std::vector<Sequence*> members;
    std::vector<Sequence*> in_step;
    Round drawing;
    for (Sequence* sequence : readers) {
        if (room == 0 || drawing.members.size() == max_generated_rows) break;
        if (sequence->request.pooling != Pooling::none) continue;
        const int32_t stop = sequence->cuts.empty() ? sequence->size() : sequence->cuts.begin()->first;
        const int32_t rows = std::min(room, stop - sequence->held);
        const bool draws = sequence->draws() && rows == sequence->unread();
        step.add_span(sequence->slot, sequence->held, next_tokens(*sequence, rows), draws ? 1 : 0);
        sequence->held += rows;
        if (sequence->timings.generated_tokens == 0) sequence->timings.prompt_tokens += rows;
        room -= rows;
        in_step.push_back(sequence);
        if (draws) {
            drawing.members.push_back({sequence});
        } else {
            members.push_back(sequence);
        }
    }
    step.feeds_drafter = speculator_.takes(step, in_step);
    runner_.submit(step);
    ++totals_.steps;
    const bool goes_on = !shared && std::ranges::all_of(members, [](const Sequence* own) { return own->unread() > 0; });
    if (drawing.members.empty()) goes_on ? runner_.keep_pace() : runner_.finish();
    if (!drawing.members.empty()) draw(drawing, step);
    for (Sequence* sequence : members) after_prompt_rows(*sequence);
    decoding_due_ = decoding_share * seconds_since(start);
}

void Scheduler::embed_step(Sequence& sequence) {
    const Capacity& capacity = runner_.capacity();
    const bool mean = sequence.request.pooling == Pooling::mean;
    const int32_t rows = std::min({sequence.unread(), capacity.prompt_rows, capacity.hidden_rows()});
    const int32_t outputs = mean ? rows : (rows == sequence.unread() ? 1 : 0);
    Step step{.kind = RowKind::prompt, .outputs = Outputs::hidden};
    step.add_span(sequence.slot, sequence.held, next_tokens(sequence, rows), outputs);
    runner_.submit(step);
    ++totals_.steps;
    sequence.held += rows;
    sequence.timings.prompt_tokens += rows;

    const std::vector<float> hidden = runner_.hidden(0, outputs);
    const float weight = mean ? 1.0F / static_cast<float>(sequence.size()) : 1.0F;
    sequence.embedding.resize(runner_.model().width());
    for (size_t i = 0; i < hidden.size(); ++i) sequence.embedding[i % sequence.embedding.size()] += weight * hidden[i];
    after_prompt_rows(sequence);
}

void Scheduler::after_prompt_rows(Sequence& sequence) {
    if (const auto cut = sequence.cuts.extract(sequence.held)) snapshot(sequence, cut.mapped());
    if (sequence.timings.generated_tokens > 0) return;
    sequence.listener(
        Progress{sequence.size(), sequence.timings.cached_tokens, sequence.held, seconds_since(sequence.phase_start)});
    if (sequence.unread() == 0) finish(sequence, Finish::Reason::max_tokens);
}

}  // namespace quern
