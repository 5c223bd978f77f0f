#include "device/expert_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "support/devices.h"

namespace quern::test {
namespace {

struct CachedCase {
    const char* name;
    op::Activation activation = op::Activation::swiglu;
    TensorType inner_type = TensorType::q4_0;
    TensorType down_type = TensorType::q8_0;
    bool biased = false;
    int32_t shared_inner = 0;
};

/// Three layers, whose cache has room for half of their experts, or which have none.
class CachedLayers {
public:
    static constexpr int32_t experts = 10;
    static constexpr int32_t used = 2;
    static constexpr int32_t width = 96;

    CachedLayers(Device& device, const CachedCase& test, bool cached) : weights_(device) {
        for (op::Experts& layer : layers_) {
            layer = {.count = experts, .used = used};
            weights_.keeps_for_cache = cached;
            layer.routed = network(test, experts, 64);
            weights_.keeps_for_cache = false;
            if (test.shared_inner > 0) layer.shared = network(test, 1, test.shared_inner);
        }
        if (cached) weights_.cache_experts(std::array{&layers_[0], &layers_[1], &layers_[2]}, experts / 2);
    }

    /// Each row takes its two of `chosen` in each of these layers. Returns the sum of the layers' results.
    std::vector<float> run(RowKind kind, const std::vector<int32_t>& chosen,
                           const std::vector<size_t>& layers = {0, 1, 2}) {
        const auto rows = static_cast<int32_t>(chosen.size()) / used;
        Rig rig(weights_.device());
        rig.set_batch(kind, {{rows}}, rows > 1 ? 3 : 0);
        std::vector<op::Choice> choices;
        for (size_t i = 0; i < chosen.size(); i += used)
            choices.insert(choices.end(), {{chosen[i], 0.625F}, {chosen[i + 1], 0.375F}, {0, 0.5F}});
        const Address table = rig.plain(2 * (used + 1));
        rig.device().write(table, std::as_bytes(std::span(choices)));
        const Activations input = rig.packed(ActivationRole::input, width, rig.random(size_t{1} * rows * width));
        const Address stream = rig.plain(width, std::vector<float>(size_t{1} * rows * width));
        for (const size_t index : layers) {
            op::Experts layer = layers_.at(index);
            layer.input = input;
            layer.choices = table;
            if (!said_to_be_chosen.empty()) layer.chosen = rig.upload(said_to_be_chosen);
            layer.residual = {.stream = stream, .normed = {.width = width}};
            rig.add(layer);
        }
        rig.watch("the residual", stream, width, rows);
        rig.run();
        return rig.results[0].values;
    }

    /// The hits and misses since the last call.
    std::pair<int, int> counts() {
        const ExpertCacheCounts now = weights_.download<ExpertCacheHeader>(layers_[0].cache.state, 1)[0].counts;
        const ExpertCacheCounts before = std::exchange(counted_, now);
        return {now.hits - before.hits, now.misses - before.misses};
    }

    /// As in op::Experts::chosen.
    std::vector<int32_t> said_to_be_chosen;

private:
    op::FeedForward network(const CachedCase& test, int32_t count, int32_t inner) {
        const auto linear = [&](TensorType type, int32_t rows, int32_t columns) {
            const Matrix matrix = weights_.matrix(type, count * rows, columns);
            return op::Linear{matrix, test.biased ? weights_.upload(weights_.random(matrix.rows)) : Address{}};
        };
        return {is_gated(test.activation) ? linear(test.inner_type, inner, width) : op::Linear{},
                linear(test.inner_type, inner, width), linear(test.down_type, width, inner), test.activation};
    }

    Rig weights_;
    std::array<op::Experts, 3> layers_;
    ExpertCacheCounts counted_;
};

/// Two different experts for each row.
std::vector<int32_t> random_choices(int32_t rows, std::mt19937& generator) {
    std::vector<int32_t> chosen;
    for (int32_t row = 0; row < rows; ++row) {
        const uint32_t first = generator() % CachedLayers::experts;
        chosen.push_back(static_cast<int32_t>(first));
        chosen.push_back(
            static_cast<int32_t>((first + 1 + generator() % (CachedLayers::experts - 1)) % CachedLayers::experts));
    }
    return chosen;
}

class CachedExperts : public testing::TestWithParam<CachedCase> {};

TEST_P(CachedExperts, GiveTheBitsOfResidentOnes) {
    CachedLayers resident(tested_device(), GetParam(), false);
    CachedLayers cached(tested_device(), GetParam(), true);
    std::mt19937 generator(1);
    // A prompt of 66 rows is grouped and goes through the cache, and one of 80 is streamed past it.
    for (const int32_t rows : {1, 5, 66, 1, 80, 2}) {
        const RowKind kind = rows > max_generated_rows ? RowKind::prompt : RowKind::generated;
        const std::vector<int32_t> chosen = random_choices(rows, generator);
        EXPECT_TRUE(cached.run(kind, chosen) == resident.run(kind, chosen)) << rows << " rows";
    }
}

INSTANTIATE_TEST_SUITE_P(ExpertCache, CachedExperts,
                         testing::Values(CachedCase{.name = "with_a_like_shared_one", .shared_inner = 64},
                                         CachedCase{"biased", op::Activation::clamped_swiglu, TensorType::mxfp4,
                                                    TensorType::mxfp4, true},
                                         CachedCase{"ungated", op::Activation::relu_squared, TensorType::q5_0,
                                                    TensorType::nvfp4, true, 128}),
                         [](const auto& test) { return test.param.name; });

class ExpertCachePolicy : public testing::Test {
protected:
    void SetUp() override {
        const DeviceInfo device = tested_device().info();
        if (device.kind == DeviceKind::cpu || std::string_view(device.name) == "Reference")
            GTEST_SKIP() << "it reads experts where they are";
    }

    /// The hits and misses of one generated row.
    std::pair<int, int> decode(const std::vector<int32_t>& chosen, const std::vector<size_t>& among = {0, 1, 2}) {
        layers.run(RowKind::generated, chosen, among);
        return layers.counts();
    }

    CachedLayers layers{tested_device(), {"plain"}, true};
};

TEST_F(ExpertCachePolicy, KeepsWhatWasUsedMostRecently) {
    // Each layer starts with its experts 0 to 4. These steps use them all, and 1 longest ago.
    EXPECT_EQ(decode({1, 2}), std::pair(6, 0));
    EXPECT_EQ(decode({0, 2}), std::pair(6, 0));
    EXPECT_EQ(decode({3, 4}), std::pair(6, 0));
    EXPECT_EQ(decode({3, 9}), std::pair(3, 3));
    EXPECT_EQ(decode({0, 2}), std::pair(6, 0));
    EXPECT_EQ(decode({4, 9}), std::pair(6, 0));
    EXPECT_EQ(decode({1, 9}), std::pair(3, 3));
}

TEST_F(ExpertCachePolicy, GivesABusyLayerTheSlotsOfOthers) {
    for (int32_t first = 0; first < CachedLayers::experts; first += 2) decode({first, first + 1}, {0});
    for (int32_t first = 0; first < CachedLayers::experts; first += 2)
        EXPECT_EQ(decode({first, first + 1}, {0}), std::pair(2, 0));
}

TEST_F(ExpertCachePolicy, KeepsWhatDecodingUsesThroughAPrompt) {
    decode({7, 8});
    std::mt19937 generator(1);
    for (const int32_t rows : {20, 80}) {
        // A prompt's last rows count as a use, so those take no other experts.
        std::vector<int32_t> chosen = random_choices(rows - 2, generator);
        chosen.insert(chosen.end(), {7, 8, 7, 8});
        layers.run(RowKind::prompt, chosen);
        EXPECT_EQ(layers.counts(), std::pair(0, 0));
        EXPECT_EQ(decode({7, 8}), std::pair(6, 0)) << "after " << rows << " rows";
    }
}

TEST_F(ExpertCachePolicy, StreamsOnlyTheChosenExpertsWhereTheyAreKnown) {
    std::vector<int32_t> chosen;
    for (int32_t row = 0; row < 40; ++row) chosen.insert(chosen.end(), {1, 6, 7, 9});
    CachedLayers resident(tested_device(), {"plain"}, false);
    const auto agrees = [&] { return layers.run(RowKind::prompt, chosen) == resident.run(RowKind::prompt, chosen); };
    layers.said_to_be_chosen = {0, 1, 0, 0, 0, 0, 1, 1, 0, 1};
    EXPECT_TRUE(agrees());
    // An expert that stays behind shows by a wrong result.
    layers.said_to_be_chosen[7] = 0;
    EXPECT_FALSE(agrees());
}

/// Three layers have one fetch more than such a batch has slots.
TEST_F(ExpertCachePolicy, LargeBatchesThatFetchFurtherAheadKeepTheirBits) {
    std::mt19937 generator(1);
    const std::vector<int32_t> chosen = random_choices(4096, generator);
    CachedLayers resident(tested_device(), {"plain"}, false);
    EXPECT_TRUE(layers.run(RowKind::prompt, chosen) == resident.run(RowKind::prompt, chosen));
}

/// More experts and slots than a block has threads, and matrices that take many chunks and several fetches.
TEST(ExpertCache, LargeLayersOfThe35BGiveTheBitsOfResidentOnes) {
    constexpr int32_t experts = 288;
    constexpr int32_t used = 8;
    constexpr int32_t width = 2048;
    constexpr int32_t inner = 512;
    const auto results = [&](bool cached) {
        Rig weights(tested_device());
        weights.keeps_for_cache = cached;
        op::Experts layer{.count = experts,
                          .used = used,
                          .routed = {{weights.matrix(TensorType::q4_k, experts * inner, width)},
                                     {weights.matrix(TensorType::q4_k, experts * inner, width)},
                                     {weights.matrix(TensorType::q6_k, experts * width, inner)}}};
        op::Experts other = layer;
        if (cached) weights.cache_experts(std::array{&other, &layer}, 150);
        std::mt19937 generator(1);
        std::vector<int32_t> order(experts);
        std::iota(order.begin(), order.end(), 0);
        std::vector<std::vector<float>> all;
        for (const int32_t rows : {1, 16, 128, 2, 640, 1}) {
            Rig rig(tested_device());
            rig.set_batch(rows > max_generated_rows ? RowKind::prompt : RowKind::generated, {{rows}});
            std::vector<op::Choice> choices;
            for (int32_t row = 0; row < rows; ++row) {
                std::ranges::shuffle(order, generator);
                for (int32_t i = 0; i <= used; ++i) choices.push_back({i < used ? order[i] : 0, 0.125F});
            }
            layer.choices = rig.upload(choices);
            layer.input = rig.packed(ActivationRole::input, width, rig.random(size_t{1} * rows * width));
            layer.residual = {.stream = rig.upload(std::vector<float>(size_t{1} * rows * width)),
                              .normed = {.width = width}};
            rig.add(layer);
            rig.watch("the residual", layer.residual.stream, width, rows);
            rig.run();
            all.push_back(rig.results[0].values);
        }
        return all;
    };
    EXPECT_TRUE(results(true) == results(false));
}

}  // namespace
}  // namespace quern::test
