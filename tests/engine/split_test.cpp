// The tested device, opened several times.

#include <atomic>
#include <thread>

#include "engine/drafter_files.h"
#include "engine/generation.h"
#include "engine/kv_store.h"
#include "engine/planning/planned_operations.h"
#include "engine/wrapped_device.h"

namespace quern::test {
namespace {

using enum SplitSettings::Mode;

EngineSettings split_settings(SplitSettings::Mode mode, std::vector<double> shares) {
    EngineSettings settings = small_settings(1024);
    for (size_t i = 1; i < shares.size(); ++i) settings.device += "," + chosen_device().name;
    settings.prompt_rows = 128;
    settings.split = {.mode = mode, .shares = std::move(shares)};
    return settings;
}

Request request_of(const Json& test) {
    return greedy(test["tokens"], static_cast<int32_t>(test["steps"].size()));
}

const Json& case_of(size_t least_tokens) {
    const Json& all = expected()["dense"];
    return *std::find_if(all.begin(), all.end(),
                         [&](const Json& test) { return test["tokens"].size() >= least_tokens; });
}

void expect_case(const EngineSettings& settings, size_t least_tokens) {
    Engine engine = tiny_engine(settings);
    std::printf("largest error %.4f\n",
                expect_close(generate(engine, request_of(case_of(least_tokens))), case_of(least_tokens)["steps"]));
}

TEST(Split, ThreeWaysAgreeWithTransformers) {
    expect_case(split_settings(tensor, {1, 1, 1}), 1);
}

TEST(Split, OnlyTheFirstBlockIsKeptOutOfInt8) {
    const ModelFile file = ModelFile::open(std::string("tests/fixtures/tiny-qwen35-q4_0.gguf"));
    for (const auto mode : {layer, tensor}) {
        const EngineSettings settings = split_settings(mode, {1, 1});
        const Engine engine = tiny_engine(settings);
        for (const int32_t device : {0, 1}) {
            std::vector<bool> sensitive;
            for (const Operation& operation :
                 planned_operations(file, settings, *engine.info().plan, device, tested_device())) {
                operation.visit([&]<class Kind>([[maybe_unused]] const Kind& op) {
                    if constexpr (std::is_same_v<Kind, op::Project> || std::is_same_v<Kind, op::ProjectAdd>)
                        sensitive.push_back(op.sensitive);
                });
            }
            // The first mixer's two products, which are too small to cut, and then the feed-forward network's last.
            const bool has_first = device == 0;
            sensitive.resize(3, true);
            EXPECT_EQ(sensitive, (std::vector{has_first, has_first, false})) << device;
        }
    }
}

TEST(Split, LargeVarietyOfShortPromptsAgreesWithTransformers) {
    for (const auto mode : {layer, tensor}) {
        for (const std::vector<double>& shares : {std::vector{1.0, 1.0}, {1.0, 1.0, 1.0}, {5.0, 1.0, 3.0, 2.0}})
            expect_case(split_settings(mode, shares), 2);
        expect_mixture_case(0, split_settings(mode, {1, 1, 1}));
    }
}

TEST(Split, LargePromptsAgreeWithTransformers) {
    for (const auto mode : {layer, tensor}) {
        for (const std::vector<double>& shares :
             {std::vector{1.0, 1.0}, {3.0, 1.0}, {1.0, 1.0, 1.0}, {1.0, 1.0, 1.0, 1.0}, std::vector(8, 1.0)}) {
            expect_case(split_settings(mode, shares), 200);
            expect_mixture_case(1, split_settings(mode, shares));
        }
    }
}

TEST(Split, LargeUnlikeBackEndsWorkTogether) {
    for (const auto mode : {layer, tensor}) {
        EngineSettings settings = split_settings(mode, {1, 1});
        settings.device = "Reference," + chosen_device().name;
        expect_case(settings, 2);
    }
}

TEST(Split, LargeRunsHaveTheSameBitsOnEveryTransportAndUnderDelays) {
    const auto pause = [] {
        static std::atomic<uint32_t> calls = 0;
        std::this_thread::sleep_for(std::chrono::microseconds(++calls * 2654435761U >> 23));
        return true;
    };
    for (const auto mode : {layer, tensor}) {
        EngineSettings settings = split_settings(mode, {1, 1, 1});
        const auto bits = [&] {
            Engine engine = tiny_engine(settings);
            return generate(engine, greedy(text_tokens(0, 300), 12)).bits();
        };
        const auto calm = bits();
        settings.split.wrap = meddle({[&](double) { return pause(); }, pause});
        for (const Transport transport : {Transport::peer, Transport::staged, Transport::relayed}) {
            settings.split.transport = transport;
            EXPECT_EQ(bits(), calm) << name_of(transport);
        }
    }
}

TEST(Split, LargeDamagedPeerCopiesAreNoticed) {
    EngineSettings settings = split_settings(tensor, {1, 1});
    const bool has_peers = !settings.device.starts_with("Vulkan");
    EXPECT_EQ(Executor(ModelFile::open(tiny_model), settings).group().transport(),
              has_peers ? Transport::peer : Transport::relayed);
    settings.split.wrap = meddle({.damages_peer_copies = true});
    EXPECT_EQ(Executor(ModelFile::open(tiny_model), settings).group().transport(),
              has_peers ? Transport::staged : Transport::relayed);
    expect_case(settings, 2);
}

TEST(Split, EachLayerHasTwoFusedReductions) {
    Executor executor(ModelFile::open(tiny_model), split_settings(tensor, {1, 1}));
    KvStore(executor).map_first_pages(page_tokens);
    Step step;
    step.add_span(0, 0, std::vector{5}, 1);
    executor.start_trace();
    executor.submit(step);
    executor.finish();
    std::map<std::string, uint64_t> launches;
    for (const KernelTrace& kernel : executor.finish_trace()) launches[kernel.name] = kernel.launches;
    EXPECT_EQ(launches["reduce_add_norm"] + launches["push_reduce_add_norm"], 2 * 2 * executor.model().layers.size());
    // Only the first layer's.
    EXPECT_EQ(launches["norm"], 2U);
}

TEST(Split, LargePartsOfPromptsTravelInBf16BetweenGpus) {
    EngineSettings settings = split_settings(tensor, {1, 1});
    settings.split.transport = Transport::relayed;
    std::atomic<int32_t> packed = 0;
    Meddling counting;
    counting.before_record = [&](const SegmentSpec& spec) {
        spec.operations[0].visit([&]<class Kind>([[maybe_unused]] const Kind& op) {
            if constexpr (std::is_same_v<Kind, op::Reduce>) packed += op.packed ? 1 : 0;
        });
        return nullptr;
    };
    settings.split.wrap = meddle(counting);
    const bool on_cpu = settings.device.starts_with("CPU");
    expect_case(settings, 200);
    EXPECT_EQ(packed.exchange(0) == 0, on_cpu);
    expect_mixture_case(1, settings);
    EXPECT_EQ(packed == 0, on_cpu);
}

TEST(Split, LargePromptsKeepBothDevicesBusyAtOnce) {
    std::atomic<int32_t> running = 0;
    std::atomic<bool> overlapped = false;
    EngineSettings settings = split_settings(layer, {1, 1});
    settings.split.wrap = meddle({[&](double) {
        if (++running == 2) overlapped = true;
        for (int i = 0; i < 100 && !overlapped; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(5));
        --running;
        return true;
    }});
    Engine engine = tiny_engine(settings);
    generate(engine, greedy(text_tokens(0, 500), 1));
    EXPECT_TRUE(overlapped);
}

TEST(Split, LargeDraftsChangeNoBit) {
    for (const auto mode : {layer, tensor}) {
        EngineSettings settings = split_settings(mode, {1, 1, 1});
        const auto replies = [&](const SpeculationSettings& speculation) {
            settings.speculation = speculation;
            Engine engine = tiny_engine(settings);
            EventStream first(engine, greedy({7}, 30));
            EventStream second(engine, greedy({4085}, 30));
            const auto both = std::pair(Generation(first).bits(), Generation(second).bits());
            EXPECT_EQ(engine.stats().drafted_tokens > 0, speculation.least_drafts > 0);
            return both;
        };
        const auto three_drafts = [](DrafterKind kind, const std::string& path) {
            return SpeculationSettings{
                .drafter = kind, .from_context = false, .draft_path = path, .most_drafts = 3, .least_drafts = 3};
        };
        const auto plain = replies(SpeculationSettings::none());
        EXPECT_EQ(replies(three_drafts(DrafterKind::mtp, "")), plain);
        EXPECT_EQ(replies(three_drafts(DrafterKind::dflash, random_dflash_file())), plain);
        SpeculationSettings pair = three_drafts(DrafterKind::dflash, random_dflash2_file());
        pair.with_mtp = true;
        pair.draft_vocabulary = 1024;
        EXPECT_EQ(replies(pair), plain);
        EXPECT_EQ(replies(three_drafts(DrafterKind::small_model, coarse_model_file())), plain);
    }
}

TEST(Split, LargeTurnTakesOnePassAndLeavesItsSnapshot) {
    for (const auto mode : {layer, tensor}) {
        Engine engine = tiny_engine(split_settings(mode, {1, 1, 1}));
        const Json& test = case_of(20);
        Request turn = request_of(test);
        const auto reply_start = static_cast<int32_t>(turn.prompt.size()) - 3;
        turn.boundaries = {{reply_start, Boundary::Kind::reply}};
        Request first_token = turn;
        first_token.max_tokens = 1;
        generate(engine, first_token);
        EXPECT_EQ(engine.stats().steps, 1U);
        const Generation retry = generate(engine, turn);
        EXPECT_EQ(retry.finish.timings.cached_tokens, reply_start);
        expect_close(retry, test["steps"]);
    }
}

TEST(Split, LargeStoredSequencesDoNotDependOnTheSplit) {
    const Scratch folder;
    const Json& test = case_of(200);
    const std::vector<int32_t> tokens = test["tokens"];
    const std::vector<EngineSettings> splits{split_settings(tensor, {1, 1, 1}), split_settings(layer, {1}),
                                             split_settings(layer, {1, 1}), split_settings(tensor, {1, 1})};
    for (size_t i = 0; i < splits.size(); ++i) {
        Engine writer = tiny_engine(splits[i]);
        generate(writer, greedy({tokens.begin(), tokens.end() - 3}, 0));
        writer.save_slot(0, folder.path("saved"));
        Engine reader = tiny_engine(splits[(i + 1) % splits.size()]);
        reader.restore_slot(0, folder.path("saved"));
        const Generation reply = generate(reader, request_of(test));
        EXPECT_EQ(reply.finish.timings.prompt_tokens, 3);
        expect_close(reply, test["steps"]);
    }
}

}  // namespace
}  // namespace quern::test
