#include "bench/product_comparison.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/fail.h"
#include "bench/quality.h"
#include "bench/sample_tokens.h"
#include "engine/kv_store.h"

namespace quern::bench {
namespace {

constexpr int32_t most_compared_tokens = 8192;
/// The last rows of each step. The logits of all would take 8 GB.
constexpr int32_t compared_outputs = 128;
/// A slow device reads fewer tokens, so that the first load stays short.
constexpr double most_reading_seconds = 4;
constexpr int32_t timed_steps = 2;

struct TimedStep {
    double seconds = 0;
    std::vector<float> logits;
};

TimedStep read_step(Executor& executor, std::span<const int32_t> tokens, int32_t rows, int32_t index) {
    Step step{.kind = RowKind::prompt};
    step.add_span(0, index * rows, tokens.subspan(size_t{1} * index * rows, rows), compared_outputs);
    const auto start = std::chrono::steady_clock::now();
    executor.submit(step);
    executor.finish();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return {taken.count(), executor.logits(0, compared_outputs)};
}

}  // namespace

int32_t compared_rows(const Capacity& capacity) {
    const int32_t rows = std::min({2048, capacity.prompt_rows, capacity.context});
    return rows < 512 ? 0 : rows;
}

ProductComparison compare_products(const ModelFile& file, EngineSettings settings, const Plan& plan) {
    const int32_t rows = compared_rows(plan.capacity);
    const int32_t steps = std::min(most_compared_tokens, plan.capacity.context) / rows;
    const std::vector<int32_t> tokens = sample_tokens(file, rows, steps);
    settings.context = steps * rows;
    settings.slots = 1;
    settings.prompt_rows = rows;
    settings.logit_rows = compared_outputs;
    settings.key_type = plan.capacity.key_type;
    settings.value_type = plan.capacity.value_type;
    // With the shorter context it might find room, where its kernel has not been checked.
    settings.fit.copies_kv = plan.capacity.copies_kv;
    settings.cache = {.checkpoints = 0, .host_bytes = 0};
    settings.speculation = SpeculationSettings::none();
    settings.vision = {};
    settings.device_options.compares_products = true;
    for (auto& [name, options] : settings.split.options) options.compares_products = true;
    Executor executor(file, settings);
    const size_t vocabulary = executor.model().vocabulary();
    if (static_cast<size_t>(std::ranges::max(tokens)) >= vocabulary)
        fail("the tokenizer has more tokens than the model has embeddings");
    KvStore(executor).map_first_pages(settings.context);

    executor.allow_lossy_products(false);
    std::vector<TimedStep> usual;
    for (double seconds = 0; std::ssize(usual) < steps && seconds < most_reading_seconds;) {
        usual.push_back(read_step(executor, tokens, rows, static_cast<int32_t>(usual.size())));
        // The first step also compiles kernels.
        if (usual.size() > 1) seconds += usual.back().seconds;
    }

    executor.allow_lossy_products(true);
    const auto count = static_cast<int32_t>(usual.size());
    double divergences = 0;
    for (int32_t index = 0; index < count; ++index) {
        TimedStep lossy = read_step(executor, tokens, rows, index);
        for (size_t first = 0; first < lossy.logits.size(); first += vocabulary) {
            divergences += divergence_of(std::span(lossy.logits).subspan(first, vocabulary),
                                         std::span(usual[index].logits).subspan(first, vocabulary));
        }
    }

    // Other models may be using the card, so the two are timed by turns, and the best time of each counts.
    double least_seconds[]{INFINITY, INFINITY};
    for (int32_t turn = 0; turn < 2 * timed_steps; ++turn) {
        executor.allow_lossy_products(turn % 2 == 1);
        least_seconds[turn % 2] = std::min(least_seconds[turn % 2], read_step(executor, tokens, rows, 0).seconds);
    }
    return {count * rows, least_seconds[0] / least_seconds[1], divergences / (count * compared_outputs)};
}

}  // namespace quern::bench
