#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <tuple>

#include "doctor/mamba_mixer.h"
#include "doctor/probes.h"
#include "support/devices.h"

namespace quern::test {
namespace {

using doctor::MambaMixer;

struct MambaSpan {
    int32_t rows;
    int32_t past;
    int32_t held_back = 0;
};

void expect_mamba_conforms(RowKind kind, const op::Mamba2& shape, const std::vector<MambaSpan>& spans) {
    expect_conforms(
        [&](Rig& rig) {
            std::vector<SpanCase> cases;
            for (const MambaSpan& span : spans) cases.push_back({span.rows, span.past});
            rig.set_batch(kind, cases, 3);
            for (size_t i = 0; i < spans.size(); ++i) rig.batch_spans()[i].held_back = spans[i].held_back;
            MambaMixer mixer(rig, shape, static_cast<int32_t>(spans.size()));
            mixer.run(rig);
            if (kind == RowKind::prompt) return;
            for (BatchSpan& span : rig.batch_spans()) span.held_back = span.rows / 2;
            mixer.replay(rig);
        },
        after_roundings(kind == RowKind::prompt ? MambaMixer::roundings : 1));
}

op::Mamba2 heads_of(int32_t size) {
    return {.heads = 4, .head_size = size, .groups = 2};
}

TEST(Mamba2, GeneratedRowsAndTheirReplay) {
    for (const int32_t size : {16, 64, 80})
        expect_mamba_conforms(RowKind::generated, heads_of(size), {{1, 9}, {2, 0}, {19, 40}, {5, 3, 5}});
}

TEST(Mamba2, PromptsAroundChunkEdges) {
    expect_mamba_conforms(RowKind::prompt, heads_of(64), {{64, 0}, {1, 5}, {65, 100}, {2, 0}, {62, 1}});
    expect_mamba_conforms(RowKind::prompt, heads_of(80), {{200, 3}, {63, 7}});
}

TEST(Mamba2, PromptsKeepTheStateBeforeTheRowsThatTheyHoldBack) {
    expect_mamba_conforms(RowKind::prompt, heads_of(64), {{66, 9, 5}, {3, 0, 2}, {33, 4, max_held_prompt_rows}});
    expect_mamba_conforms(RowKind::prompt, heads_of(64), {{5, 9, 3}, {3, 0, 2}});
}

TEST(Mamba2, HeadsThatAreSmallOrSplitAmongBlocks) {
    expect_mamba_conforms(RowKind::prompt, {.heads = 2, .head_size = 16, .groups = 1}, {{70, 2}});
    expect_mamba_conforms(RowKind::prompt, {.heads = 3, .head_size = 96, .groups = 3}, {{70, 2}});
    expect_mamba_conforms(RowKind::prompt, {.heads = 1, .head_size = 128, .groups = 1}, {{70, 2}});
}

TEST(Mamba2, SmallDecaysCountAfterATokenThatErasesTheState) {
    expect_conforms(
        [](Rig& rig) {
            rig.set_batch(RowKind::prompt, {{128, 3}});
            MambaMixer mixer(rig, {.heads = 1, .head_size = 64, .groups = 1}, 1);
            op::Mamba2& mamba = mixer.mamba;
            // Steps of about 1e-8 decay by a tenth each, and the first token's step of 1 by ten million.
            const int32_t width = mamba.step_column(1);
            std::vector<float> inputs = rig.random(size_t{128} * width);
            for (int32_t row = 0; row < 128; ++row) inputs[row * width + width - 1] = row == 0 ? 1 : -18.5F;
            mamba.input = rig.packed(ActivationRole::output, width, inputs);
            mamba.output = rig.plain(mamba.inner());
            mamba.step_bias = rig.upload(std::vector{0.0F});
            mamba.decay_rate = rig.upload(std::vector{-1e7F});
            rig.add(mamba);
            rig.watch("the output", mamba.output, mamba.inner(), rig.rows());
            rig.run();
        },
        after_roundings(MambaMixer::roundings));
}

TEST(Mamba2, GeneratedRowsDoNotDependOnHowTheyAreBatched) {
    const auto after_batches_of = [](int32_t size) {
        const auto results = results_on(tested_device(), [&](Rig& rig) {
            rig.set_batch(RowKind::generated, {{size, 5}});
            MambaMixer mixer(rig, heads_of(80), 1);
            for (int32_t done = 0; done < 18; done += size) {
                mixer.run(rig);
                rig.continue_batch({size});
            }
        });
        const Table& outputs = results.end()[-3];
        return std::tuple(std::vector(outputs.values.end() - outputs.width, outputs.values.end()),
                          results.end()[-2].values, results.back().values);
    };
    EXPECT_TRUE(after_batches_of(18) == after_batches_of(1));
}

TEST(Mamba2, PassesItsFirstLoadCheck) {
    const Operation mamba = heads_of(80);
    const std::vector<Check> checks =
        checks_of(doctor::probes_of({&mamba, 1}, 512).at(0), KernelFamily::delta_net, tested_device().info());
    ASSERT_FALSE(checks.empty());
    for (const Check& check : checks) expect_conforms(check);
}

TEST(Mamba2, LargeHeadsOfNemotron) {
    expect_mamba_conforms(RowKind::prompt, {.heads = 64, .head_size = 64, .groups = 8}, {{333, 64, 2}, {70, 0}});
    expect_mamba_conforms(RowKind::prompt, {.heads = 128, .head_size = 80, .groups = 8}, {{130, 64}});
}

}  // namespace
}  // namespace quern::test
