#include <gtest/gtest.h>

#include <cmath>

#include "base/arithmetic.h"
#include "doctor/int8_verdict.h"
#include "support/devices.h"

namespace quern::test {
namespace {

Device& int8_device() {
    static Device* const device = [] {
        DeviceChoice choice = chosen_device();
        choice.options.products = Products::int8;
        return open_choice(choice).release();
    }();
    return *device;
}

/// The fewest rows with which every back end takes int8, and a ragged end.
constexpr RowCase long_prompt{RowKind::prompt, 451, 61};
/// More than one block, and enough for a row's error to be near its expectation.
constexpr int32_t channels = 269;

Scenario projection(TensorType type, int32_t columns, const std::function<void(std::vector<float>&)>& change = {},
                    const RowCase& rows = long_prompt) {
    return [=](Rig& rig) {
        rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
        std::vector<float> values = rig.random(size_t{1} * rig.rows() * columns);
        if (change) change(values);
        const op::Project project{rig.packed(ActivationRole::input, columns, values),
                                  {rig.matrix(type, channels, columns)},
                                  1,
                                  rig.activations(ActivationRole::output, channels)};
        rig.add(project);
        rig.watch("output", ActivationRole::output, project.output);
        rig.run();
    };
}

void expect_int8_conforms(const Scenario& scenario, int products = 1) {
    EXPECT_EQ(first_difference(int8_device(), {"", scenario, after_int8_products(products)}), "");
}

TEST(Int8, PassesTheFirstLoadsChecks) {
    for (const Check& check : int8_checks()) EXPECT_EQ(first_difference(int8_device(), check), "") << check.name;
}

TEST(Int8, IsUsedForLongPromptsAlone) {
    const auto differs = [](const RowCase& rows) {
        const Scenario scenario = projection(TensorType::q4_0, 64, {}, rows);
        return results_on(int8_device(), scenario)[0].values != results_on(tested_device(), scenario)[0].values;
    };
    EXPECT_FALSE(differs({RowKind::prompt, 61, 3}));
    EXPECT_FALSE(differs({RowKind::generated, 13, 3}));
    if (std::string_view(int8_device().info().advice).find("int8") != std::string_view::npos)
        GTEST_SKIP() << int8_device().info().advice;
    EXPECT_TRUE(differs(long_prompt));
}

TEST(Int8, LeavesSensitiveProductsAsTheyAre) {
    const Scenario scenario = [](Rig& rig) {
        rig.set_batch(long_prompt.kind, {{long_prompt.rows}}, long_prompt.padding);
        const auto input = [&] { return rig.packed(ActivationRole::input, 64, rig.random(size_t{64} * rig.rows())); };
        const op::Project project{
            input(), {rig.matrix(TensorType::q4_0, 32, 64)}, 1, rig.activations(ActivationRole::output, 32), true};
        rig.add(project);
        const Address stream = rig.plain(32, rig.random(size_t{32} * rig.rows()));
        rig.add(op::ProjectAdd{input(), {rig.matrix(TensorType::q4_0, 32, 64)}, {stream}, true});
        rig.watch("output", ActivationRole::output, project.output);
        rig.watch("stream", stream, 32, rig.rows());
        rig.run();
    };
    const auto with_int8 = results_on(int8_device(), scenario);
    const auto without = results_on(tested_device(), scenario);
    for (size_t i = 0; i < 2; ++i) EXPECT_EQ(with_int8[i].values, without[i].values) << i;
}

class Int8Types : public testing::TestWithParam<TensorTypeInfo> {};

TEST_P(Int8Types, LargeProjection) {
    expect_int8_conforms(projection(GetParam().type, round_up(352, GetParam().block_values)));
}

INSTANTIATE_TEST_SUITE_P(Int8, Int8Types, testing::ValuesIn(tensor_types),
                         [](const auto& named) { return std::string(named.param.name); });

/// As in real models: a column that is always large, and one that is huge in the first row. Without the balance or the
/// rotation, the error passes the bound.
TEST(Int8, OutlierColumnsLeaveTheOthersTheirPrecision) {
    constexpr int32_t columns = 256;
    const Scenario scenario = [](Rig& rig) {
        rig.set_batch(long_prompt.kind, {{long_prompt.rows}}, long_prompt.padding);
        std::vector<float> values = rig.random(size_t{1} * rig.rows() * columns);
        for (size_t i = 5; i < values.size(); i += columns) values[i] = 100;
        values[200] = 2000;
        // The weights are small where the input is always large, or that column would hide the rest.
        std::vector<float> weights = rig.random(size_t{channels} * columns);
        for (size_t i = 5; i < weights.size(); i += columns) weights[i] /= 100;
        const op::Project project{rig.packed(ActivationRole::input, columns, values),
                                  {rig.loaded({.type = TensorType::f32, .rows = channels, .columns = columns},
                                              std::as_bytes(std::span(weights)))},
                                  1,
                                  rig.activations(ActivationRole::output, channels)};
        rig.add(project);
        rig.watch("output", ActivationRole::output, project.output);
        rig.run();
    };
    expect_int8_conforms(scenario, 2);
}

TEST(Int8, ColumnsOfZerosAndValuesPastF16DoNoHarm) {
    expect_int8_conforms(projection(TensorType::q8_0, 160, [](std::vector<float>& values) {
        for (size_t i = 0; i < values.size(); ++i) values[i] *= i % 160 < 70 ? 0 : 1e9F;
    }));
}

TEST(Int8, AValueThatIsNotFiniteSpoilsItsOwnRowAndNoOther) {
    const auto outputs_with = [](float value) {
        const auto change = [&](std::vector<float>& values) { values[3] = value; };
        return results_on(int8_device(), projection(TensorType::q4_0, 64, change))[0].values;
    };
    const std::vector<float> clean = outputs_with(0);
    for (const float value : {INFINITY, NAN}) {
        const std::vector<float> spoilt = outputs_with(value);
        EXPECT_FALSE(std::isfinite(spoilt[0])) << value;
        EXPECT_TRUE(std::equal(clean.begin() + channels, clean.end(), spoilt.begin() + channels)) << value;
    }
}

TEST(Int8, LargeActivationsWithBiases) {
    for (const auto activation : {op::Activation::swiglu, op::Activation::geglu, op::Activation::relu_squared}) {
        expect_int8_conforms(
            [&](Rig& rig) {
                rig.set_batch(long_prompt.kind, {{long_prompt.rows}}, long_prompt.padding);
                const auto linear = [&] {
                    return op::Linear{rig.matrix(TensorType::q4_0, 160, 96), rig.upload(rig.random(160))};
                };
                const op::GateUp gate_up{rig.packed(ActivationRole::input, 96, rig.random(size_t{96} * rig.rows())),
                                         is_gated(activation) ? linear() : op::Linear{}, linear(),
                                         rig.activations(ActivationRole::input, 160), activation};
                rig.add(gate_up);
                rig.watch("hidden", gate_up);
                rig.run();
            },
            4);
    }
}

/// More rows than one band of blocks, more channels than one block, and a row too wide for one round of threads.
TEST(Int8, LargeShapes) {
    Check check = feed_forward_check({RowKind::prompt, 2400, 32}, 96, 544, std::vector(3, TensorType::q4_0));
    expect_int8_conforms(check.scenario, 4);
    expect_int8_conforms(projection(TensorType::bf16, 8416));
}

}  // namespace
}  // namespace quern::test
