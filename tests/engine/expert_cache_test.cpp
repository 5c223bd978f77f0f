#include "bench/placement_speeds.h"
#include "engine/executor.h"
#include "engine/generation.h"

namespace quern::test {
namespace {

Engine mixture_engine(EngineSettings settings, double cached_share) {
    settings.fit.cached_expert_share = cached_share;
    return {ModelFile::open(std::string("tests/fixtures/tiny-qwen35moe-q4_k_m.gguf")), settings};
}

/// The two layers differ in their types, so each gets a cache that holds it whole. tests/product/test_expert_cache.py
/// has misses too.
void expect_same_bits_with_a_cache(const EngineSettings& settings, int32_t prompt_tokens) {
    Engine cached = mixture_engine(settings, 0.25);
    if (!cached.info().plan->placement.caches_experts()) GTEST_SKIP() << "the CPU needs no cache";
    Engine resident = mixture_engine(settings, 0);
    const Request request = greedy(text_tokens(0, prompt_tokens), 6);
    EXPECT_EQ(generate(cached, request).bits(), generate(resident, request).bits());
    ExpertCacheCounts counts;
    cached.with_executor([&](Executor& executor) { counts = expert_cache_counts(executor.shards()); });
    EXPECT_GT(counts.hits, 0U);
    EXPECT_EQ(cached.stats().expert_hits, counts.hits);
    EXPECT_EQ(cached.stats().expert_misses, counts.misses);
}

TEST(ExpertCache, IsTakenWithSlowerPromptsOnlyIfAWholeTurnIsMuchFaster) {
    const bench::PlacementSpeeds in_layers{157, 1678, 4931};
    EXPECT_TRUE(bench::cache_pays({362, 1320, 3816}, in_layers));
    EXPECT_FALSE(bench::cache_pays({200, 1320, 3816}, in_layers));
    EXPECT_TRUE(bench::cache_pays({180, 1600, 4900}, in_layers));
    EXPECT_FALSE(bench::cache_pays({165, 3000, 9000}, in_layers));
}

TEST(ExpertCache, ChangesNoBitOfAReply) {
    expect_same_bits_with_a_cache(small_settings(512), 9);
}

TEST(ExpertCache, LargePromptsKeepTheirBitsUnderALayerSplit) {
    EngineSettings settings = small_settings(512);
    settings.device += "," + settings.device;
    expect_same_bits_with_a_cache(settings, 140);
}

}  // namespace
}  // namespace quern::test
