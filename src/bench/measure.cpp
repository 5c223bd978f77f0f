#include "bench/measure.h"

#include <chrono>
#include <list>
#include <numeric>
#include <random>

#include "base/fail.h"
#include "engine/event_stream.h"
#include "engine/kv_store.h"

namespace quern::bench {
namespace {

void append_random(std::vector<int32_t>& tokens, int32_t count, int32_t vocabulary, std::mt19937& generator) {
    for (int32_t i = 0; i < count; ++i) tokens.push_back(static_cast<int32_t>(generator() % vocabulary));
}

Timings await(EventStream& stream) {
    for (;;) {
        Event event = stream.next();
        if (const auto* finish = std::get_if<Finish>(&event)) {
            if (finish->reason != Finish::Reason::max_tokens) fail("the benchmark stopped early: {}", finish->error);
            return finish->timings;
        }
    }
}

double seconds_of(const auto& action) {
    const auto start = std::chrono::steady_clock::now();
    action();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double time_requests(Engine& engine, const Test& test, const std::vector<int32_t>& prefix, std::mt19937& generator) {
    // A prompt ends in one sampled token. Without a prompt, one token starts the generation and is its first step.
    Request request{.max_tokens = test.generated + (test.prompt > 0 ? 1 : 0),
                    .reads_cache = test.depth > 0,
                    .extends_cache = false};
    std::vector<Request> requests(test.streams, request);
    for (Request& stream_request : requests) {
        stream_request.prompt = prefix;
        append_random(stream_request.prompt, std::max(test.prompt, 1), engine.info().vocabulary, generator);
    }
    return seconds_of([&] {
        std::list<EventStream> streams;
        for (Request& stream_request : requests) streams.emplace_back(engine, std::move(stream_request));
        for (EventStream& stream : streams) {
            if (await(stream).cached_tokens != test.depth) fail("the depth of {} was not kept", test.name());
        }
    });
}

/// Bare steps without drafting or replay, so they go to the executor directly.
double time_rows(Executor& executor, const Test& test, std::mt19937& generator) {
    KvStore(executor).map_first_pages(int64_t{test.generated} * test.rows);
    const SampleBatch samples{.requests = std::vector<SampleRequest>(test.rows)};
    return seconds_of([&] {
        for (int32_t i = 0; i < test.generated; ++i) {
            std::vector<int32_t> tokens;
            append_random(tokens, test.rows, executor.model().vocabulary(), generator);
            Step step;
            step.add_span(0, i * test.rows, tokens, test.rows);
            executor.submit(step);
            executor.sample(samples);
        }
    });
}

}  // namespace

int64_t Test::context() const {
    return depth + (prompt + int64_t{generated} * rows + 3 * page_tokens) * streams;
}

std::string Test::name() const {
    std::string name = prompt > 0 ? fmt::format("pp{}", prompt) : "";
    if (generated > 0) name += fmt::format("{}tg{}", name.empty() ? "" : "+", generated);
    if (rows > 1) name += fmt::format(" x {} rows", rows);
    if (streams > 1) name += fmt::format(" x {} streams", streams);
    return depth > 0 ? fmt::format("{} @ d{}", name, depth) : name;
}

Measurement measure(Engine& engine, const Test& test, const Method& method) {
    std::mt19937 generator(1);
    std::vector<int32_t> prefix;
    append_random(prefix, test.depth, engine.info().vocabulary, generator);
    if (test.depth > 0) {
        EventStream stream(engine, {.prompt = prefix, .max_tokens = 0});
        await(stream);
    }
    const auto once = [&](const Test& part) {
        double seconds = 0;
        if (part.rows == 1) return time_requests(engine, part, prefix, generator);
        engine.with_executor([&](Executor& executor) { seconds = time_rows(executor, part, generator); });
        return seconds;
    };

    Test brief = test;
    brief.generated = std::min(test.generated, engine.info().speculation == "none" ? 4 : 2 * most_draft_tokens);
    if (method.warm_up) {
        once(brief);
        // A card's clock falls while its driver compiles for that first run, and takes a while to rise again.
        constexpr double rising_seconds = 0.35;
        const bool is_gpu = engine.info().device.kind == DeviceKind::gpu;
        for (double seconds = 0; is_gpu && seconds < rising_seconds;) seconds += once(brief);
    }
    Measurement measurement;
    const EngineStats before = engine.stats();
    for (int32_t i = 0; i < method.repetitions; ++i) measurement.seconds.push_back(once(test));
    const EngineStats after = engine.stats();
    measurement.steps = after.steps - before.steps;
    measurement.drafted_tokens = after.drafted_tokens - before.drafted_tokens;
    measurement.accepted_drafts = after.accepted_drafts - before.accepted_drafts;
    if (method.trace) {
        engine.with_executor([](Executor& executor) { executor.start_trace(); });
        measurement.traced_seconds = once(test);
        engine.with_executor([&](Executor& executor) { measurement.kernels = executor.finish_trace(); });
    }
    return measurement;
}

}  // namespace quern::bench
