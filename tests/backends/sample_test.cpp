#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "device/sampling.h"
#include "support/devices.h"

namespace quern::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

struct SampleCase {
    int32_t vocabulary = 5003;
    int32_t samples = 12;
    SampleRequest request;
    std::vector<LogitAdjustment> adjustments;
    std::vector<uint32_t> mask;
    std::function<void(std::span<float>)> change = [](std::span<float>) {};
};

/// The logits are bf16 values, so many are tied.
std::vector<int32_t> sample_on(Device& device, const SampleCase& test) {
    Rig rig(device);
    std::vector<int32_t> outputs(test.samples);
    std::iota(outputs.begin(), outputs.end(), 0);
    rig.set_batch(RowKind::generated, {{test.samples}}, 1, outputs);
    std::vector<float> logits = rig.random(size_t{1} * test.samples * test.vocabulary, 3);
    std::vector<SampleRequest> requests(test.samples, test.request);
    for (int32_t i = 0; i < test.samples; ++i) {
        test.change(std::span(logits).subspan(size_t{1} * i * test.vocabulary, test.vocabulary));
        requests[i].position = i;
        requests[i].first_adjustment = static_cast<int32_t>(test.adjustments.size());
        requests[i].adjustments = static_cast<int32_t>(test.adjustments.size());
        requests[i].mask = test.mask.empty() ? -1 : 1;
    }
    // Each table starts with another request's entries, which differ.
    std::vector<LogitAdjustment> adjustments;
    for (const LogitAdjustment& adjustment : test.adjustments) adjustments.push_back({adjustment.token, 0, 0});
    adjustments.insert(adjustments.end(), test.adjustments.begin(), test.adjustments.end());
    std::vector<uint32_t> masks(test.mask.size(), 1);
    masks.insert(masks.end(), test.mask.begin(), test.mask.end());
    const op::Sample sample{rig.upload(logits),      test.vocabulary,   rig.upload(requests),
                            rig.upload(adjustments), rig.upload(masks), rig.plain(1)};
    rig.add(sample);
    rig.run();
    return rig.download<int32_t>(sample.tokens, test.samples);
}

std::vector<int32_t> same_tokens(const SampleCase& test) {
    std::vector<int32_t> tokens = sample_on(tested_device(), test);
    EXPECT_EQ(tokens, sample_on(reference_device(), test));
    return tokens;
}

TEST(Sample, GreedyTakesTheLowestOfTheBest) {
    EXPECT_EQ(same_tokens({.change = [](std::span<float> logits) { logits[4000] = logits[300] = logits[301] = 50; }}),
              std::vector<int32_t>(12, 300));
}

TEST(Sample, EveryFilterAndTheirCombinations) {
    for (const SampleRequest request : {SampleRequest{.temperature = 1},
                                        {.temperature = 3, .top_k = 1},
                                        {.temperature = 9, .top_k = 5},
                                        {.temperature = 9, .top_k = 40},
                                        {.temperature = 9, .top_k = 3000},
                                        {.temperature = 2, .top_k = 9999},
                                        {.temperature = 5, .top_p = 0.5F},
                                        {.temperature = 5, .top_p = 0},
                                        {.temperature = 5, .min_p = 0.1F},
                                        {.seed = 7, .temperature = 4, .top_k = 20, .top_p = 0.8F, .min_p = 0.05F}}) {
        SCOPED_TRACE(testing::Message() << request.top_k << " " << request.top_p << " " << request.min_p);
        same_tokens({.request = request});
    }
}

TEST(Sample, TheWholeVocabularyOfThe27B) {
    same_tokens({.vocabulary = 248320, .samples = 3, .request = {.temperature = 1, .top_k = 20, .top_p = 0.95F}});
}

TEST(Sample, PenaltiesAndBiases) {
    SampleCase test{.request = {.repeat_penalty = 1.5F, .frequency_penalty = 0.25F, .presence_penalty = 1}};
    for (int32_t token = 0; token < test.vocabulary; token += 2) {
        test.adjustments.push_back({token, token % 3, token % 7 == 0 ? -infinity : static_cast<float>(token % 5)});
    }
    same_tokens(test);
}

TEST(Sample, EachPenaltyChangesALogitByItsFormula) {
    struct Penalised {
        float logit;
        LogitAdjustment adjustment;
        SampleRequest request;
        float expected;
    };
    for (const Penalised& test :
         {Penalised{4, {0, 3, 0}, {.frequency_penalty = 0.5F}, 2.5F},
          Penalised{4, {0, 3, 0}, {.presence_penalty = 0.5F}, 3.5F}, Penalised{4, {0, 3, 2}, {.repeat_penalty = 2}, 3},
          Penalised{-2, {0, 1, 0}, {.repeat_penalty = 2}, -4},
          Penalised{4, {0, 0, 1}, {.repeat_penalty = 2, .presence_penalty = 1}, 5}}) {
        // Token 0 must beat a rival just below its expected logit, and lose to one just above.
        for (const int32_t winner : {0, 1}) {
            const auto set = [&](std::span<float> logits) {
                logits[0] = test.logit;
                logits[1] = test.expected + (winner == 1 ? 0.125F : -0.125F);
            };
            EXPECT_EQ(same_tokens({2, 1, test.request, {test.adjustment}, {}, set}), std::vector{winner})
                << test.expected;
        }
    }
}

TEST(Sample, MasksLeaveOnlyTheirTokens) {
    SampleCase test{.request = {.temperature = 50, .top_k = 20}, .mask = std::vector<uint32_t>(157)};
    test.mask[0] = 1U << 3;
    test.mask[156] = 1U << 10;
    for (const int32_t token : same_tokens(test)) EXPECT_TRUE(token == 3 || token == 5002) << token;
    test.mask[0] = test.mask[156] = 0;
    EXPECT_EQ(same_tokens(test), std::vector<int32_t>(12, no_token));
}

TEST(Sample, LogitsThatAreNotFiniteGiveNoToken) {
    for (const float bad : {infinity, std::nanf("")}) {
        EXPECT_EQ(same_tokens({.change = [&](std::span<float> logits) { logits[77] = bad; }}),
                  std::vector<int32_t>(12, no_token));
    }
}

TEST(Sample, TokensFollowTheProbabilities) {
    int32_t likelier = 0;
    for (uint64_t seed = 0; seed < 20; ++seed) {
        const auto set = [](std::span<float> logits) { logits[0] = 1 + (logits[1] = 0); };
        for (const int32_t token :
             sample_on(tested_device(), {2, 50, {.seed = seed, .temperature = 0.5F}, {}, {}, set}))
            likelier += 1 - token;
    }
    // The sigmoid of 2, and three standard deviations of 1,000 samples.
    EXPECT_NEAR(likelier, 881, 31);
}

}  // namespace
}  // namespace quern::test
