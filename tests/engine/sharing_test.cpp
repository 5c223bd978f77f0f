#include "engine/stepped_engine.h"

namespace quern::test {
namespace {

int32_t prefilled_tokens(const std::vector<Generation>& replies) {
    int32_t tokens = 0;
    for (const Generation& reply : replies) tokens += reply.finish.timings.prompt_tokens;
    return tokens;
}

TEST(Sharing, LargeColdPrefixIsPrefilledOnceForEightRequests) {
    // Also with fewer slots than requests, and with a system prompt that ends just before the fork.
    for (const auto& [slots, system_end] : {std::pair{8, 0}, {3, 0}, {8, 296}}) {
        EngineSettings settings = small_settings();
        settings.slots = slots;
        Engine engine = tiny_engine(settings);
        std::vector<Request> requests;
        for (int32_t i = 0; i < 8; ++i) {
            requests.push_back(greedy(joined(text_tokens(0, 300), tokens_about(i, 10)), 3));
            if (system_end > 0) requests.back().boundaries = {{system_end, Boundary::Kind::system_end}};
        }
        const std::vector<Generation> replies = generate_together(engine, requests);
        EXPECT_EQ(prefilled_tokens(replies), 300 + 8 * 10 + (system_end > 0 ? 7 * 4 : 0));
        expect_close(replies.back(), cold(engine, requests.back()).best());
    }
}

TEST(Sharing, LargeEqualPromptsGiveEqualBits) {
    Engine engine = tiny_engine(small_settings());
    const std::vector<Generation> replies = generate_together(engine, std::vector(4, greedy(text_tokens(0, 150), 4)));
    EXPECT_EQ(prefilled_tokens(replies), 150 + 3);
    for (const Generation& reply : replies) EXPECT_EQ(reply.bits(), replies[0].bits());
}

EngineSettings settings_for_sharing() {
    EngineSettings settings = settings_without_drafts(8192);
    settings.slots = 8;
    settings.prompt_rows = 128;
    settings.split.wrap = meddle(without_layers());
    return settings;
}

TEST(Sharing, LargeGroupsShareWhatEachHasInCommon) {
    SteppedEngine engine(settings_for_sharing(), {.fixed = 1});
    std::vector<const Sequence*> sequences;
    for (int32_t i = 0; i < 8; ++i) {
        const auto start = joined(tokens_about(0, 1000), tokens_about(i % 2, 500));
        sequences.push_back(&engine.submit(greedy(joined(start, tokens_about(i, 50)), 2)));
        // They arrive while the first is under way.
        if (i % 2 == 0) engine.step();
    }
    while (engine.scheduler.has_work()) engine.step();
    EXPECT_EQ(engine.scheduler.stats().prompt_tokens, 1000 + 2 * 500 + 8 * 50);
}

TEST(Sharing, LargeFollowerTakesOverFromALeaderThatIsCancelled) {
    SteppedEngine engine(settings_for_sharing(), {.fixed = 1});
    auto& leader = const_cast<Sequence&>(engine.submit(greedy(tokens_about(0, 1000), 2)));
    const Sequence& follower = engine.submit(greedy(tokens_about(0, 1100), 2));
    const Sequence& unrelated = engine.submit(greedy(tokens_about(1, 20), 1));
    while (leader.computed < 500) engine.step();
    EXPECT_TRUE(unrelated.finished);
    leader.cancelled = true;
    while (!follower.finished) engine.step();
    EXPECT_EQ(engine.scheduler.stats().prompt_tokens, 1100 + 20);
}

TEST(Sharing, LargeErasedSlotLeavesTheConversationsThatStartAlike) {
    Engine engine = tiny_engine(small_settings());
    const auto conversation = [](int32_t topic) {
        Request request = greedy(joined(text_tokens(0, 150), tokens_about(topic, 80)), 2);
        request.boundaries = {{150, Boundary::Kind::system_end}};
        return request;
    };
    generate(engine, conversation(1));
    generate(engine, conversation(2));
    // The server prefills the next turn, which leaves the reply as it was generated.
    generate(engine, {.prompt = joined(conversation(2).prompt, tokens_about(3, 20)), .max_tokens = 0, .idle = true});
    engine.erase_slot(0);
    Request erased = conversation(2);
    erased.extends_cache = false;
    EXPECT_EQ(generate(engine, erased).finish.timings.cached_tokens, 150);
    EXPECT_EQ(warm(engine, conversation(1)).cached_tokens, 229);
    engine.erase_slot(0);
    EXPECT_EQ(generate(engine, erased).finish.timings.cached_tokens, 0);
}

TEST(Sharing, IdleWorkLeavesTimeForTheNextRequest) {
    constexpr auto quiet = std::chrono::milliseconds(20);
    SteppedEngine engine(small_settings());
    const Sequence& reply = engine.submit(greedy(text_tokens(0, 20), 1));
    const Sequence& idle = engine.submit({.prompt = tokens_about(1, 20), .max_tokens = 0, .idle = true});
    // What it has waited before the reply ends does not count.
    std::this_thread::sleep_for(quiet);
    const auto start = Clock::now();
    while (!reply.finished) engine.step();
    while (!idle.started) engine.step();
    EXPECT_GE(Clock::now() - start, quiet);
    while (!idle.finished) engine.step();
    EXPECT_EQ(idle.timings.prompt_tokens, 20);
}

}  // namespace
}  // namespace quern::test
