// What the operations do for speculation.

#include <gtest/gtest.h>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum ActivationRole;

TEST(Drafting, EmbedsTokensThatOnlyTheDeviceKnows) {
    expect_conforms(
        [](Rig& rig) {
            rig.set_batch(RowKind::generated, {{4}});
            for (int32_t row = 0; row < 4; ++row) rig.batch_rows()[row].token = row == 0 ? 9 : -row;
            const Address residual = rig.plain(256);
            rig.add(op::Embed{rig.matrix(TensorType::q4_0, 40, 256), residual, rig.upload(std::vector{33, -1, 5})});
            rig.watch("residual", residual, 256, 4);
            rig.run();
        },
        after_roundings(2));
}

TEST(Drafting, JoinsEachRowWithTheHiddenStateBeforeIt) {
    for (const int32_t rows : {3, 70}) {
        expect_conforms(
            [&](Rig& rig) {
                constexpr int32_t width = 320;
                rig.set_batch(rows == 3 ? RowKind::generated : RowKind::prompt, {{rows, 5}, {2, 0}, {1, 9}}, 2);
                rig.batch_spans()[0].held_back = rows == 3 ? 1 : 0;
                rig.batch_spans()[2].held_back = rows == 3 ? 1 : 0;
                const auto random_rows = [&] { return rig.plain(width, rig.random(size_t{width} * rig.rows(), 30)); };
                const op::JoinHidden join{
                    random_rows(), rig.norm(width), random_rows(),   random_rows(),
                    4 * width,     rig.norm(width), rig.norm(width), rig.activations(input, 2 * width)};
                rig.add(join);
                rig.add(op::Carry{join.residual, width, join.carried, join.slot_stride});
                rig.add(op::Clear{join.embedded, width});
                rig.watch("joined", input, join.output);
                rig.watch("carried", join.carried, width, 3);
                rig.watch("cleared", join.embedded, width, rig.rows());
                rig.run();
            },
            after_roundings(2));
    }
}

TEST(Drafting, AReplayLeavesTheBitsOfTheKeptRowsAlone) {
    const auto states_after = [](int32_t kept, bool drafted) {
        Rig rig(tested_device());
        rig.set_batch(RowKind::generated, {{drafted ? 16 : kept, 7}});
        DeltaMixer mixer(rig, 1, 3, 1);
        const auto states = [&] { return rig.download<float>(mixer.delta_net.states, size_t{3} * mixer.state_floats); };
        const std::vector<float> before = states();
        if (drafted) rig.batch_spans()[0].held_back = 16;
        mixer.run(rig);
        if (!drafted) return states();
        EXPECT_TRUE(states() == before);
        rig.batch_spans()[0].held_back = 16 - kept;
        mixer.delta_net.output = {};
        rig.add(mixer.delta_net);
        rig.run();
        return states();
    };
    for (const int32_t kept : {1, 2, 5, 16}) EXPECT_TRUE(states_after(kept, true) == states_after(kept, false)) << kept;
}

TEST(Drafting, AttentionWithoutQueriesExtendsTheCache) {
    for (const int32_t rows : {3, 70}) {
        expect_conforms(
            [&](Rig& rig) {
                const AttentionCase test{.key_type = TensorType::q8_0};
                rig.set_batch(rows == 3 ? RowKind::generated : RowKind::prompt, {{rows, 2}});
                const op::Attention whole = describe(rig, test);
                op::Attention storing = whole;
                storing.heads = 0;
                storing.input = rig.packed(output, 2 * test.head_size, rig.random(size_t{2} * test.head_size * rows));
                rig.add(storing);
                rig.run();
                rig.continue_batch({1});
                attend(rig, whole, test, rig.random(test.width()));
            },
            after_roundings(7));
    }
}

TEST(Drafting, ABlockSeesItsWholeSpan) {
    for (const int32_t window : {0, 20}) {
        const AttentionCase test{.spans = {{16, 55}, {5, 0}}, .heads = 4, .window = window, .sees_whole_span = true};
        expect_conforms(attention_check(test));
        expect_conforms(attention_check(test.as_prompt({{140, 3}})));
    }
}

}  // namespace
}  // namespace quern::test
