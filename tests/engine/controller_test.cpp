#include "engine/speculation/controller.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "engine/speculation/context_match.h"

namespace quern::test {
namespace {

std::vector<double> geometric(double rate) {
    std::vector<double> chances;
    for (int i = 1; i <= 15; ++i) chances.push_back(std::pow(rate, i));
    return chances;
}

/// The first sequence's order, once the controller has met a device on which each further row costs `row_cost`.
DraftOrder settled(const DraftOffer& offer, size_t sequences, double row_cost, double pass_cost) {
    DraftController controller({.most_rows = 64, .row_cost = 0.01});
    std::vector<DraftOrder> orders;
    for (int round = 0; round < 100; ++round) {
        orders = controller.choose(std::vector(sequences, offer));
        int32_t rows = 0;
        for (const DraftOrder& order : orders) rows += 1 + order.count;
        const int32_t passes = orders[0].source == DraftSource::network ? orders[0].count : 0;
        if (passes > 0) controller.record_draft_pass(pass_cost);
        controller.record_round(rows, passes, 1 + row_cost * (rows - 1) + passes * pass_cost);
    }
    return orders[0];
}

TEST(Controller, FindsTheDepthThatPaysMost) {
    // (1 + 0.7 + ... + 0.7^d) / (1 + 0.08 d) peaks at 5, and with 0.95 for 0.7 it still rises at 15.
    EXPECT_EQ(settled({.from_network = geometric(0.7)}, 1, 0.02, 0.06).count, 5);
    EXPECT_EQ(settled({.from_network = geometric(0.95)}, 1, 0.02, 0.06).count, 15);
}

TEST(Controller, TakesTheBetterSource) {
    EXPECT_EQ(settled({geometric(0.9), geometric(0.9)}, 1, 0.02, 0.06).source, DraftSource::context);
    EXPECT_EQ(settled({geometric(0.2), geometric(0.8)}, 1, 0.02, 0.06).source, DraftSource::network);
}

TEST(Controller, BacksOffWhereDraftingLoses) {
    EXPECT_EQ(settled({.from_network = geometric(0.05)}, 1, 0.02, 0.06).count, 0);
    EXPECT_EQ(settled({.from_network = geometric(0.6)}, 1, 0.7, 0.1).count, 0);
    EXPECT_GT(settled({.from_network = geometric(0.6)}, 1, 0.1, 0.06).count, 0);
    EXPECT_EQ(settled({.from_network = geometric(0.6)}, 24, 0.1, 0.06).count, 0);
}

TEST(ContextMatch, AgreesWithASearchOfEveryEarlierPlace) {
    std::mt19937 generator(1);
    std::vector<int32_t> tokens;
    ContextMatch match;
    while (tokens.size() < 2000) {
        const size_t source = generator() % (tokens.size() + 1);
        const bool copies = generator() % 4 == 0 && source < tokens.size();
        for (size_t i = 0, count = 1 + generator() % (copies ? 50 : 3); i < count; ++i) {
            tokens.push_back(copies ? tokens[source + i] : static_cast<int32_t>(generator() % 6));
        }
        match.update(tokens);
        std::array<int32_t, 6> longest_before{};
        for (size_t next = 1; next < tokens.size(); ++next) {
            int32_t length = 0;
            while (length < std::min<int64_t>(next, ContextMatch::longest) &&
                   tokens[next - 1 - length] == tokens.rbegin()[length])
                ++length;
            longest_before[tokens[next]] = std::max(longest_before[tokens[next]], length);
        }
        ASSERT_EQ(match.length(), *std::max_element(longest_before.begin(), longest_before.end()));
        if (match.length() == 0) continue;
        ASSERT_EQ(longest_before[match.drafts(tokens, 1)[0]], match.length());
    }
}

TEST(ContextMatch, ARepeatingTextGoesOnPastItsEnd) {
    const std::vector tokens{9, 1, 2, 1, 2};
    ContextMatch match;
    match.update(tokens);
    EXPECT_EQ(match.drafts(tokens, 5), (std::vector{1, 2, 1, 2, 1}));
}

}  // namespace
}  // namespace quern::test
