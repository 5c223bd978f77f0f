#include "engine/expert_division.h"

#include <numeric>
#include <random>

#include "engine/generation.h"

namespace quern::test {
namespace {

/// Each row's choices have the weight 1, and the shared expert's follows them.
std::vector<op::Choice> choices_of(const std::vector<std::vector<int32_t>>& rows) {
    std::vector<op::Choice> choices;
    for (const auto& row : rows) {
        for (const int32_t expert : row) choices.push_back({expert, 1});
        choices.push_back({0, 0.5F});
    }
    return choices;
}

TEST(ExpertDivision, TheCpuTakesTheExpertsWithTheFewestRowsUntilBothFinishTogether) {
    // Experts 0 to 5 have 1, 0, 4, 2, 1 and 2 rows.
    const std::vector<op::Choice> choices = choices_of({{2, 0}, {2, 3}, {2, 5}, {2, 4}, {3, 5}});
    const auto kept_by_gpu = [&](const CpuAssist& assist) {
        std::vector<op::Choice> on_cpu = choices;
        return assist.divide(on_cpu, 2, 6).chosen;
    };
    EXPECT_EQ(kept_by_gpu({{1, 1.1, 0}}), (std::vector{0, 0, 1, 1, 0, 1}));
    EXPECT_EQ(kept_by_gpu({{1, 0, 2.1}}), (std::vector{0, 0, 1, 1, 1, 1}));
    EXPECT_EQ(kept_by_gpu({{1, 9, 0}}), (std::vector{1, 0, 1, 1, 1, 1}));
    EXPECT_EQ(kept_by_gpu({{1, 0, 0}}), (std::vector{0, 0, 1, 0, 0, 0}));
    // Half of the six are missing: 0.645 of the idle one, and 2.355 of the needed ones, most likely those with one row.
    EXPECT_EQ(kept_by_gpu({{1, 2.35, 0}, 0.5}), (std::vector{0, 0, 1, 1, 1, 1}));
    EXPECT_EQ(kept_by_gpu({{1, 2.35, 0}, 0.54}), (std::vector{0, 0, 1, 1, 1, 1}));
    EXPECT_EQ(kept_by_gpu({{1, 2.36, 0}, 0.5}), (std::vector{1, 0, 1, 1, 1, 1}));
}

TEST(ExpertDivision, EveryChoiceIsMultipliedOnce) {
    std::mt19937 generator(1);
    std::uniform_real_distribution<double> unit;
    for (int32_t trial = 0; trial < 200; ++trial) {
        const auto count = static_cast<int32_t>(4 + generator() % 60);
        const auto used = static_cast<int32_t>(1 + generator() % 4);
        std::vector<int32_t> order(count);
        std::iota(order.begin(), order.end(), 0);
        std::vector<std::vector<int32_t>> rows(1 + generator() % 40);
        for (auto& row : rows) {
            std::ranges::shuffle(order, generator);
            row.assign(order.begin(), order.begin() + used);
        }
        const std::vector<op::Choice> whole = choices_of(rows);
        std::vector<op::Choice> on_cpu = whole;
        const CpuAssist assist{{unit(generator), unit(generator), unit(generator) / 8}, unit(generator)};
        const GpuShare gpu = assist.divide(on_cpu, used, count);
        for (size_t i = 0; i < whole.size(); ++i) {
            const bool is_shared = static_cast<int32_t>(i) % (used + 1) == used;
            const op::Choice taken = gpu.choices[i].weight != 0 ? gpu.choices[i] : on_cpu[i];
            ASSERT_EQ(std::pair(taken.expert, taken.weight), std::pair(whole[i].expert, whole[i].weight));
            ASSERT_EQ(gpu.choices[i].weight + (is_shared ? 0 : on_cpu[i].weight), whole[i].weight);
            ASSERT_TRUE(is_shared || gpu.chosen[gpu.choices[i].expert] != 0);
        }
    }
}

TEST(ExpertDivision, OnlyPromptsAreDividedAndOnlyWhereThatPays) {
    op::Experts layer{.input = {.width = 2560}, .count = 512, .used = 10, .cache = {.slots = 512}};
    const CpuAssist assist{{60e-6, 30e-6, 4e-6}};
    const auto prompt = [](int32_t rows) { return BatchShape{RowKind::prompt, rows}; };
    for (const int32_t rows : {4, 64, 512, 1024}) EXPECT_TRUE(assist.divides(layer, prompt(rows), false)) << rows;
    EXPECT_FALSE(assist.divides(layer, prompt(1088), false));
    EXPECT_FALSE(assist.divides(layer, {RowKind::generated, 16}, false));
    EXPECT_FALSE((CpuAssist{assist.costs, 0.9}.divides(layer, prompt(512), false)));
    EXPECT_FALSE((CpuAssist{{60e-6, 900e-6, 4e-6}}.divides(layer, prompt(512), false)));

    layer.cache = {};
    EXPECT_FALSE(assist.divides(layer, prompt(512), false));
    layer.routed.down.matrix.on_host = true;
    EXPECT_FALSE(assist.divides(layer, prompt(64), true));
    EXPECT_TRUE(assist.divides(layer, prompt(128), true));
    EXPECT_FALSE((CpuAssist{{900e-6, 30e-6, 4e-6}}.divides(layer, prompt(128), true)));
}

/// With costs that give the CPU about half of the experts.
EngineSettings assisted(FitSettings fit) {
    EngineSettings settings = small_settings(512);
    settings.fit = std::move(fit);
    settings.fit.expert_costs[settings.device] = {1, 0.5, 0};
    KernelLevel& gemv = settings.device_options[KernelFamily::gemv].level;
    gemv = std::max(gemv, KernelLevel::portable);
    return settings;
}

TEST(CpuAssist, ShortPromptsChangeByRoundingAlone) {
    EngineSettings settings = assisted({.cached_expert_share = 0.25});
    const ModelFile file = ModelFile::open(std::string("tests/fixtures/tiny-qwen35moe-q4_k_m.gguf"));
    Engine engine(file, settings);
    if (!engine.info().plan->placement.caches_experts()) GTEST_SKIP() << "the CPU needs no assistance";
    expect_mixture_case(0, settings);

    const Request request = greedy(text_tokens(0, 9), 2);
    settings.fit.expert_costs.clear();
    Engine alone(file, settings);
    EXPECT_NE(generate(alone, request).bits(), generate(engine, request).bits());
}

TEST(CpuAssist, LargePromptsAgreeWithTransformersWhereverTheExpertsAre) {
    for (const FitSettings& fit :
         {FitSettings{.cached_expert_share = 0.25}, {.host_expert_layers = 2}, {.gpu_layers = 1}}) {
        EngineSettings settings = assisted(fit);
        for (const int32_t rows : {48, 128, 512}) {
            settings.prompt_rows = rows;
            expect_mixture_case(1, settings);
        }
        settings.device += "," + settings.device;
        expect_mixture_case(1, settings);
    }
}

}  // namespace
}  // namespace quern::test
