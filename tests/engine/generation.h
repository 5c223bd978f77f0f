#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "engine/event_stream.h"
#include "formats/model_file.h"
#include "support/devices.h"
#include "support/fixtures.h"
#include "support/scratch.h"

namespace quern::test {

inline EngineSettings small_settings(int32_t context = 4096) {
    return {.device = chosen_device().name,
            .device_options = chosen_device().options,
            .context = context,
            .slots = 4,
            .warm_up = false};
}

inline Engine tiny_engine(const EngineSettings& settings) {
    return {ModelFile::open(tiny_model), settings};
}

struct Generation {
    std::vector<GeneratedToken> steps;
    Finish finish;

    explicit Generation(EventStream& stream) {
        for (;;) {
            const Event event = stream.next();
            if (const auto* step = std::get_if<GeneratedToken>(&event)) steps.push_back(*step);
            if (!std::holds_alternative<Finish>(event)) continue;
            finish = std::get<Finish>(event);
            EXPECT_EQ(finish.error, "");
            return;
        }
    }

    std::vector<std::pair<int32_t, float>> bits() const {
        std::vector<std::pair<int32_t, float>> pairs;
        for (const GeneratedToken& step : steps) pairs.emplace_back(step.token, step.log_probability);
        return pairs;
    }

    /// In the form of expected.json.
    Json best() const {
        Json all = Json::array();
        for (const GeneratedToken& step : steps) {
            Json& entries = all.emplace_back(Json::array());
            for (size_t i = 0; i < 4; ++i) entries.push_back({step.top[i].token, step.top[i].log_probability});
        }
        return all;
    }
};

inline Request greedy(std::vector<int32_t> prompt, int32_t count) {
    return {.prompt = std::move(prompt), .max_tokens = count, .top_probabilities = 64};
}

inline Generation generate(Engine& engine, Request request) {
    EventStream stream(engine, std::move(request));
    return Generation(stream);
}

/// Real text: part of the longest fixture.
inline std::vector<int32_t> text_tokens(int32_t first, int32_t count) {
    const auto all = expected()["dense"].back()["tokens"].get<std::vector<int32_t>>();
    return {all.begin() + first, all.begin() + first + count};
}

/// How far a token's probability may be from the expected one. The first bound is the tighter for likely tokens, and
/// the second for the rest.
struct Tolerance {
    double probability = 0.03;
    double log_probability = 0.3;
};

/// Compares up to and with the first step at which a near tie goes the other way. Returns the largest difference in
/// log probability.
inline double expect_close(const Generation& actual, const Json& steps, Tolerance tolerance = {}) {
    double largest = 0;
    EXPECT_EQ(actual.steps.size(), steps.size());
    for (size_t i = 0; i < std::min(steps.size(), actual.steps.size()); ++i) {
        const auto& top = actual.steps[i].top;
        for (const Json& pair : steps[i]) {
            const auto found =
                std::find_if(top.begin(), top.end(), [&](TokenProbability entry) { return entry.token == pair[0]; });
            const double computed = found == top.end() ? -HUGE_VAL : found->log_probability;
            const auto right = pair[1].get<double>();
            EXPECT_NEAR(std::exp(computed), std::exp(right), tolerance.probability)
                << "step " << i << ", token " << pair[0];
            EXPECT_NEAR(computed, right, tolerance.log_probability) << "step " << i << ", token " << pair[0];
            largest = std::max(largest, std::abs(computed - right));
        }
        if (actual.steps[i].token != steps[i][0][0]) break;
    }
    return largest;
}

/// The fixture's routers have no near ties, so every back end must choose the experts that transformers chose.
inline void expect_mixture_case(size_t index, const EngineSettings& settings) {
    Engine engine(ModelFile::open(std::string("tests/fixtures/tiny-qwen35moe-q4_k_m.gguf")), settings);
    const Json& test = expected()["moe"][index];
    const Generation reply = generate(engine, greedy(test["tokens"], static_cast<int32_t>(test["steps"].size())));
    std::printf("largest error %.4f\n",
                expect_close(reply, test["steps"], {.probability = 0.1, .log_probability = 0.3}));
}

}  // namespace quern::test
