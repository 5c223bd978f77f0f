#include <list>
#include <map>

#include "engine/drafter_files.h"
#include "engine/executor.h"
#include "engine/generation.h"

namespace quern::test {
namespace {

using History = SpeculationSettings::History;

EngineSettings plain_settings(int32_t context = 4096) {
    EngineSettings settings = small_settings(context);
    settings.slots = 8;
    settings.speculation = SpeculationSettings::none();
    return settings;
}

/// `depth` 0 leaves it to the controller.
EngineSettings drafting(DrafterKind kind, int32_t depth, EngineSettings settings = plain_settings()) {
    settings.speculation = {.drafter = kind,
                            .from_context = kind == DrafterKind::none,
                            .most_drafts = depth > 0 ? depth : most_draft_tokens,
                            .least_drafts = depth};
    if (kind == DrafterKind::dflash) settings.speculation.draft_path = random_dflash_file();
    if (kind == DrafterKind::small_model) settings.speculation.draft_path = coarse_model_file();
    return settings;
}

Request chat(size_t index) {
    const Json& test = expected()["chat"][index];
    Request request = greedy(test["tokens"], 200);
    request.end_tokens = {test["steps"].back()[0][0]};
    return request;
}

Request renaming() {
    return chat(6);
}

/// Allows every token but those that would repeat the last but one.
class NoEchoes final : public TokenConstraint {
public:
    void fill_mask(std::span<uint32_t> mask) override {
        std::fill(mask.begin(), mask.end(), ~0U);
        mask[last_[0] / 32] &= ~(1U << last_[0] % 32);
    }
    bool accept(int32_t token) override {
        if (token == last_[0]) return false;
        last_ = {last_[1], token};
        return true;
    }
    std::unique_ptr<TokenConstraint> clone() const override { return std::make_unique<NoEchoes>(*this); }

private:
    std::array<int32_t, 2> last_{};
};

/// Eight kinds. Their prompts are one token, or are cached, since rows of prompts that share a step may round
/// otherwise.
std::vector<Request> mixed_requests(int32_t count) {
    std::vector<Request> requests;
    for (int32_t i = 0; i < 8; ++i) requests.push_back(greedy(text_tokens(3 * i, 1), count + i));
    requests[0] = renaming();
    requests[1].sampling = {.temperature = 0.8F, .top_k = 20, .top_p = 0.95F, .seed = 1};
    // So hot that a random drafter, which meets the same noise, is often right.
    requests[2].sampling = {.temperature = 30, .seed = 2};
    requests[3].sampling = {.repeat_penalty = 1.05F, .presence_penalty = 0.2F, .penalty_window = 8};
    requests[4].constraint = std::make_shared<NoEchoes>();
    requests[5].reasoning = {.open = true, .closing_tokens = {9}, .budget = 7, .forced_ending = {40, 41, 9}};
    requests[6].sampling.biases = {{text_tokens(5, 1)[0], 2}};
    for (Request& request : requests) request.top_probabilities = 0;
    return requests;
}

std::vector<Generation> run_all(Engine& engine, std::vector<Request> requests, bool together) {
    std::vector<Generation> results;
    std::list<EventStream> streams;
    for (Request& request : requests) {
        streams.emplace_back(engine, std::move(request));
        if (!together) results.emplace_back(streams.back());
    }
    return together ? std::vector<Generation>(streams.begin(), streams.end()) : results;
}

class EveryDrafter : public testing::TestWithParam<DrafterKind> {};

TEST_P(EveryDrafter, LargeRunsKeepEveryBitAtEveryDepth) {
    Engine plain = tiny_engine(plain_settings());
    const std::vector<Generation> right = run_all(plain, mixed_requests(24), false);
    for (int32_t depth = 0; depth <= most_draft_tokens; ++depth) {
        Engine engine = tiny_engine(drafting(GetParam(), depth));
        for (const bool together : {false, true}) {
            const EngineStats before = engine.stats();
            const std::vector<Generation> found = run_all(engine, mixed_requests(24), together);
            for (size_t i = 0; i < right.size(); ++i)
                EXPECT_EQ(found[i].bits(), right[i].bits()) << depth << " " << together << " " << i;
            if (depth == 0) continue;
            const uint64_t accepted = engine.stats().accepted_drafts - before.accepted_drafts;
            EXPECT_GT(accepted, 0U) << depth;
            EXPECT_GT(engine.stats().drafted_tokens - before.drafted_tokens, accepted) << depth;
        }
    }
}

TEST_P(EveryDrafter, LargeRequestFillsTheContextAndNoMore) {
    const Request request = greedy(text_tokens(0, 220), -1);
    Engine plain = tiny_engine(plain_settings(256));
    Engine engine = tiny_engine(drafting(GetParam(), 15, plain_settings(256)));
    const Generation found = generate(engine, request);
    EXPECT_EQ(found.finish.reason, Finish::Reason::context_full);
    EXPECT_EQ(found.bits(), generate(plain, request).bits());
}

TEST_P(EveryDrafter, LargeConversationGoesOnFromItsEndTokenAfterARestart) {
    const Scratch scratch;
    Request first = renaming();
    const std::vector<int32_t> padding = text_tokens(0, 300);
    first.prompt.insert(first.prompt.begin(), padding.begin(), padding.end());
    const auto second_turn = [&](EngineSettings settings, bool restarts) {
        if (restarts) settings.cache.disk_folder = scratch.folder();
        std::optional<Engine> engine(std::in_place, ModelFile::open(tiny_model), settings);
        Request second = first;
        for (const GeneratedToken& step : generate(*engine, first).steps) second.prompt.push_back(step.token);
        const auto computed = static_cast<int32_t>(second.prompt.size()) - 1;
        second.prompt.insert(second.prompt.end(), padding.begin(), padding.begin() + 50);
        second.max_tokens = 30;
        if (restarts) engine.emplace(ModelFile::open(tiny_model), settings);
        Generation result = generate(*engine, second);
        EXPECT_EQ(result.finish.timings.cached_tokens, computed);
        return result;
    };
    const Generation restored = second_turn(drafting(GetParam(), 5), true);
    EXPECT_EQ(restored.bits(), second_turn(plain_settings(), false).bits());
    // The drafter's own state came back too.
    EXPECT_EQ(restored.finish.timings.accepted_drafts,
              second_turn(drafting(GetParam(), 5), false).finish.timings.accepted_drafts);
}

INSTANTIATE_TEST_SUITE_P(Speculation, EveryDrafter,
                         testing::Values(DrafterKind::none, DrafterKind::mtp, DrafterKind::dflash,
                                         DrafterKind::small_model),
                         [](const auto& named) {
                             return std::string(std::array{"context", "mtp", "dflash", "small_model"}[named.index]);
                         });

double acceptance_of(const EngineSettings& settings, const Request& request) {
    Engine engine = tiny_engine(settings);
    const Timings timings = generate(engine, request).finish.timings;
    std::printf("%d of %d drafts were accepted\n", timings.accepted_drafts, timings.drafted_tokens);
    return static_cast<double>(timings.accepted_drafts) / timings.drafted_tokens;
}

TEST(Speculation, MtpGuessesACopy) {
    EXPECT_GE(acceptance_of(drafting(DrafterKind::mtp, 3), renaming()), 0.9);
}

TEST(Speculation, LargePromptLeavesMtpAsGoodAsThePeers) {
    // llama.cpp accepts 86 of 121.
    EXPECT_GE(acceptance_of(drafting(DrafterKind::mtp, 3), greedy(expected()["dense"][3]["tokens"], 128)),
              0.9 * 86 / 121);
}

TEST(Speculation, LargeSideFileDraftsAsTheModelsOwnLayerDoes) {
    const Scratch scratch;
    const auto is_mtp = [](const TensorInfo& tensor) { return tensor.name.starts_with("blk.8."); };
    write_tensors_of(tiny_model, scratch.path("mtp-tiny.gguf"), is_mtp);
    write_tensors_of(tiny_model, scratch.path("tiny.gguf"), std::not_fn(is_mtp));
    Engine whole = tiny_engine(drafting(DrafterKind::mtp, 3));
    EngineSettings with_side_file = drafting(DrafterKind::mtp, 3);
    with_side_file.speculation.draft_path = scratch.path("mtp-tiny.gguf");
    Engine parted(ModelFile::open(scratch.path("tiny.gguf")), with_side_file);
    const Request request = greedy(text_tokens(0, 200), 60);
    EXPECT_EQ(generate(parted, request).finish.timings.accepted_drafts,
              generate(whole, request).finish.timings.accepted_drafts);
}

TEST(Speculation, DeepPromptKeepsItsTailInASparseHistory) {
    Request request = renaming();
    for (int32_t i = 0; i < 6; ++i) {
        const std::vector<int32_t> padding = text_tokens(0, 1000);
        request.prompt.insert(request.prompt.begin(), padding.begin(), padding.end());
    }
    request.max_tokens = 60;
    std::map<History, Timings> timings;
    for (const History history : {History::full, History::sparse}) {
        EngineSettings settings = drafting(DrafterKind::mtp, 3, plain_settings(8192));
        settings.prompt_rows = 500;
        settings.speculation.history = history;
        Engine engine = tiny_engine(settings);
        engine.with_executor([](Executor& executor) { executor.device().start_trace(); });
        const Generation cold = generate(engine, request);
        engine.with_executor([&](Executor& executor) {
            for (const KernelTrace& kernel : executor.device().finish_trace()) {
                // The steps from 4,500 to 5,500 are left out, and each draft is one more.
                if (std::string_view(kernel.name) != "join_hidden") continue;
                EXPECT_EQ(engine.stats().steps + cold.finish.timings.drafted_tokens - kernel.launches,
                          history == History::sparse ? 2U : 0U);
            }
        });
        timings[history] = cold.finish.timings;
        EXPECT_EQ(generate(engine, request).finish.timings.accepted_drafts, timings[history].accepted_drafts);
    }
    EXPECT_GE(timings[History::sparse].accepted_drafts, 0.9 * timings[History::full].accepted_drafts);
}

TEST(Speculation, DeepPromptFillsTheGapsThatAnotherLeftInItsPages) {
    const Scratch scratch;
    Request request = renaming();
    for (int32_t i = 0; i < 5; ++i) {
        const std::vector<int32_t> padding = text_tokens(0, 1000);
        request.prompt.insert(request.prompt.begin(), padding.begin(), padding.end());
    }
    request.max_tokens = 60;
    // The drafter skips the place where the shorter prompt ends, and needs just that for the shorter one's reply.
    Request longer = greedy(request.prompt, 1);
    const std::vector<int32_t> more = text_tokens(0, 1000);
    longer.prompt.insert(longer.prompt.end(), more.begin(), more.end());
    EngineSettings settings = drafting(DrafterKind::mtp, 3, plain_settings(16384));
    settings.prompt_rows = 500;
    settings.speculation.history = History::sparse;
    settings.cache.disk_folder = scratch.folder();

    std::optional<Engine> engine(std::in_place, ModelFile::open(tiny_model), settings);
    generate(*engine, longer);
    engine.emplace(ModelFile::open(tiny_model), settings);
    // This brings its pages back from the disk.
    EXPECT_GT(generate(*engine, longer).finish.timings.cached_tokens, request.prompt.size());
    const Timings first = generate(*engine, request).finish.timings;
    EXPECT_LT(first.cached_tokens, 4500);
    for (const bool restarts : {false, true}) {
        if (restarts) engine.emplace(ModelFile::open(tiny_model), settings);
        const Timings resumed = generate(*engine, request).finish.timings;
        EXPECT_EQ(resumed.cached_tokens, request.prompt.size() - 1);
        EXPECT_EQ(resumed.accepted_drafts, first.accepted_drafts) << restarts;
        EXPECT_EQ(resumed.drafted_tokens, first.drafted_tokens) << restarts;
    }
}

TEST(Speculation, LargeSampleOfDraftedTokensFollowsTheModel) {
    Engine engine = tiny_engine(drafting(DrafterKind::mtp, 2));
    // A sample's place within the model's cumulative distribution is uniform, whatever the context.
    std::array<double, 10> tenths{};
    double samples = 0;
    std::mt19937 generator(1);
    for (uint64_t seed = 0; seed < 30; ++seed) {
        Request request = greedy(text_tokens(0, 40), 60);
        request.sampling = {.temperature = 1, .seed = seed};
        request.top_probabilities = engine.info().vocabulary;
        for (const GeneratedToken& step : generate(engine, request).steps) {
            double place = std::exp(step.log_probability) * std::generate_canonical<double, 32>(generator);
            for (size_t i = 0; step.top[i].token != step.token; ++i) place += std::exp(step.top[i].log_probability);
            tenths[std::min<size_t>(9, static_cast<size_t>(10 * place))] += 1;
            samples += 1;
        }
    }
    double chi_squared = 0;
    for (const double count : tenths) chi_squared += std::pow(count - samples / 10, 2) / (samples / 10);
    EXPECT_GT(engine.stats().accepted_drafts, 0.2 * samples);
    // The 99.9th percentile with nine degrees of freedom.
    EXPECT_LT(chi_squared, 27.9);
}

TEST(Speculation, AWrongDrafterIsRefusedByName) {
    EngineSettings settings = drafting(DrafterKind::dflash, 3);
    settings.speculation.drafter = DrafterKind::mtp;
    EXPECT_EQ(error_of([&] { tiny_engine(settings); }),
              random_dflash_file() + " is a drafter for --spec-type draft-dflash, not draft-mtp");
    settings.speculation = {DrafterKind::small_model};
    EXPECT_EQ(error_of([&] { tiny_engine(settings); }), "--spec-type draft-simple needs a file: give -md");
}

}  // namespace
}  // namespace quern::test
