// The scheduler's steps that generate, and the tokens that come of them.

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "engine/scheduler.h"

namespace quern {

void Scheduler::decode_step() {
    const auto start = Clock::now();
    for (const auto& sequence : running_) {
        if (sequence->slot >= 0 && sequence->decoding()) grow(*sequence);
    }
    std::vector<Sequence*> ready;
    for (const auto& sequence : running_) {
        if (sequence->slot >= 0 && sequence->decoding()) ready.push_back(sequence.get());
    }
    for (size_t first = 0; first < ready.size(); first += max_generated_rows) {
        decode_round(std::span(ready).subspan(first, std::min<size_t>(ready.size() - first, max_generated_rows)));
    }
    decoding_due_ = std::max(0.0, decoding_due_ - seconds_since(start));
}

void Scheduler::decode_round(std::span<Sequence* const> sequences) {
    Round round;
    for (Sequence* sequence : sequences)
        round.members.push_back({sequence, room_ahead(*sequence, speculator_.reach())});
    speculator_.draft(round);
    Step step;
    for (const Round::Member& member : round.members) {
        Sequence& sequence = *member.sequence;
        std::vector<int32_t> tokens{sequence.tokens.back()};
        tokens.insert(tokens.end(), member.drafts.begin(), member.drafts.end());
        const auto rows = static_cast<int32_t>(tokens.size());
        step.add_span(sequence.slot, sequence.held, tokens, rows);
        step.spans.back().held_back = rows > 1 ? rows : 0;
        if (++sequence.held == sequence.prompt_size()) ++sequence.timings.prompt_tokens;
    }
    runner_.submit(step);
    ++totals_.steps;
    draw(round, step);
    speculator_.learn(round);
}

void Scheduler::draw(Round& round, Step& step) {
    struct Verdict {
        int32_t first_output = 0;
        int32_t usable_drafts = 0;
        std::optional<Finish::Reason> ending;
        std::string error;
    };
    std::vector<Verdict> verdicts(round.members.size());
    const auto for_each_member = [&](const auto& action) {
        for (size_t i = 0; i < verdicts.size(); ++i) {
            try {
                if (!verdicts[i].ending) action(round.members[i], *round.members[i].sequence, verdicts[i]);
            } catch (const Error& error) {
                verdicts[i].ending = Finish::Reason::failed;
                verdicts[i].error = error.what();
            }
        }
    };

    const auto needs_drafts = [](const Round::Member& member) { return member.sequence->drawing.needs_tokens(); };
    if (std::any_of(round.members.begin(), round.members.end(), needs_drafts)) speculator_.resolve(round);
    Draws draws;
    for_each_member([&](Round::Member& member, Sequence& sequence, Verdict& verdict) {
        verdict.first_output = static_cast<int32_t>(draws.requests.size());
        verdict.usable_drafts =
            sequence.drawing.add_to(draws, sequence.tokens, member.drafts, runner_.model().vocabulary());
    });
    const std::vector<int32_t> tokens = runner_.draw(draws);
    speculator_.resolve(round);
    for_each_member([&](Round::Member& member, Sequence& sequence, Verdict& verdict) {
        sequence.timings.drafted_tokens += static_cast<int32_t>(member.drafts.size());
        for (int32_t& accepted = member.accepted;; ++accepted, ++sequence.held) {
            verdict.ending = emit(sequence, tokens[verdict.first_output + accepted], verdict.first_output + accepted);
            if (accepted == verdict.usable_drafts || sequence.tokens.back() != member.drafts[accepted]) return;
            if (sequence.drawing.has_left_free_text()) return;
            ++sequence.timings.accepted_drafts;
            if (verdict.ending || sequence.cancelled) return;
        }
    });

    if (step.verifies()) {
        for (size_t i = 0; i < step.spans.size(); ++i) {
            BatchSpan& span = step.spans[i];
            // A span without drafts has been taken already.
            span.held_back = span.rows - (span.rows > 1 ? 1 + round.members[i].accepted : 0);
        }
        runner_.replay(step);
    }
    for (size_t i = 0; i < verdicts.size(); ++i) {
        if (verdicts[i].ending) finish(*round.members[i].sequence, *verdicts[i].ending, verdicts[i].error);
    }
}

std::optional<Finish::Reason> Scheduler::emit(Sequence& sequence, int32_t drawn, int32_t output) {
    const Request& request = sequence.request;
    if (drawn == no_token) {
        const std::vector<float> logits = runner_.logits(output);
        if (std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
            fail("the grammar and the logit biases leave no token to choose");
        }
        cache_.forget(sequence.tokens);
        fail("the model's logits are not finite at position {}", sequence.size());
    }
    GeneratedToken generated{.token = sequence.drawing.accept(drawn)};
    generated.is_end = std::count(request.end_tokens.begin(), request.end_tokens.end(), generated.token) > 0;
    if (request.top_probabilities >= 0) add_probabilities(generated, runner_.logits(output), request.top_probabilities);

    Timings& timings = sequence.timings;
    if (timings.generated_tokens++ == 0) {
        timings.prompt_seconds = seconds_since(std::exchange(sequence.phase_start, Clock::now()));
        sequence.listener(Progress{sequence.size(), timings.cached_tokens, sequence.size(), timings.prompt_seconds});
    } else {
        timings.generation_seconds = seconds_since(sequence.phase_start);
    }
    sequence.tokens.push_back(generated.token);
    const bool is_end = generated.is_end;
    sequence.listener(std::move(generated));
    if (is_end) return Finish::Reason::end_token;
    if (timings.generated_tokens == request.max_tokens) return Finish::Reason::max_tokens;
    if (sequence.size() >= runner_.capacity().context) return Finish::Reason::context_full;
    return std::nullopt;
}

}  // namespace quern
