// The parts that operations share: Activation, Linear, Residual and Router.

#include <gtest/gtest.h>

#include <cmath>
#include <utility>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum ActivationRole;
using enum TensorType;
using op::Activation;

const std::vector<RowCase> part_rows{{RowKind::generated, 1, 0}, {RowKind::generated, 13, 3}, {RowKind::prompt, 67, 5}};

op::Linear random_linear(Rig& rig, TensorType type, int32_t rows, int32_t columns, float bias_spread) {
    const Matrix matrix = rig.matrix(type, rows, columns);
    return {matrix, bias_spread > 0 ? rig.upload(rig.random(rows, bias_spread)) : Address{}};
}

/// A matrix that copies the first columns of its input, which no device rounds.
Matrix copying_matrix(Rig& rig, int32_t rows, int32_t columns) {
    std::vector<float> ones(size_t{1} * rows * columns);
    for (int64_t row = 0; row < rows; ++row) ones[row * (columns + 1)] = 1;
    return rig.loaded({{}, f32, rows, columns}, std::as_bytes(std::span(ones)));
}

struct ResidualCase {
    bool post_norm = false;
    float scale = 1;
    bool next_norm = true;
};

const std::vector<ResidualCase> residual_cases{{true, 1}, {false, 0.375F}, {true, 1.5F, false}};

op::Residual random_residual(Rig& rig, int32_t width, const ResidualCase& test) {
    op::Residual residual{.stream = rig.plain(width, rig.random(size_t{1} * rig.rows() * width, 0.25F)),
                          .normed = rig.activations(input, width),
                          .scale = test.scale};
    if (test.next_norm) residual.next_norm = rig.norm(width);
    // An epsilon so large that the other norm's cannot stand in for it.
    if (test.post_norm) residual.post_norm = {rig.norm(width).weight, 0.5F};
    return residual;
}

void run_and_watch(Rig& rig, const op::Residual& residual) {
    rig.watch("stream", residual.stream, residual.normed.width, rig.rows());
    if (residual.next_norm.weight) rig.watch("normed", input, residual.normed);
    rig.run();
}

/// The values are those of transformers 5.27: ACT2FN, and GptOssExperts for the clamped one.
TEST(Activations, AgreeWithTransformers) {
    const float firsts[]{-2.5F, -0.5F, 1.5F, 9};
    const float ups[]{-8, 3, 10, -0.25F};
    const std::pair<Activation, std::vector<float>> cases[]{
        {Activation::swiglu, {1.51716F, -0.566311F, 12.2636F, -2.24972F}},
        {Activation::clamped_swiglu, {0.209917F, -0.598446F, 11.1333F, 5.24996F}},
        {Activation::geglu, {0.120674F, -0.462858F, 13.9957F, -2.25F}},
        {Activation::relu_squared, {0, 0, 2.25F, 81}},
        {Activation::gelu, {-0.0150843F, -0.154286F, 1.39957F, 9}},
        {Activation::exact_gelu, {-0.0155242F, -0.154269F, 1.39979F, 9}},
        {Activation::none, {-2.5F, -0.5F, 1.5F, 9}}};
    for (const auto& test : cases) {
        const Activation activation = test.first;
        // A row holds one value throughout, so that no rounding depends on its neighbours. Part of it is a bias.
        const Scenario scenario = [&](Rig& rig) {
            rig.set_batch(RowKind::generated, {{4}});
            std::vector<float> values;
            std::vector<float> bias(32, 1);
            if (is_gated(activation)) bias.resize(64, 2);
            for (int row = 0; row < 4; ++row) {
                values.insert(values.end(), 32, firsts[row] - 1);
                if (is_gated(activation)) values.insert(values.end(), 32, ups[row] - 2);
            }
            const op::Activate activate{rig.packed(output, static_cast<int32_t>(bias.size()), values), rig.upload(bias),
                                        activation, rig.activations(input, 32)};
            rig.add(activate);
            rig.watch("activated", input, activate.output);
            rig.run();
        };
        for (const auto& [device, tolerance] : {std::pair{&reference_device(), 2e-5}, {&tested_device(), 0x1p-8}}) {
            const std::vector<float> found = results_on(*device, scenario)[0].values;
            for (size_t i = 0; i < found.size(); ++i) {
                const float expected = test.second[i / 32];
                ASSERT_NEAR(found[i], expected, tolerance * std::abs(expected)) << static_cast<int>(activation);
            }
        }
    }
}

TEST(Activations, EndAProductWithItsBiases) {
    for (const Activation activation : {Activation::swiglu, Activation::clamped_swiglu, Activation::geglu,
                                        Activation::relu_squared, Activation::exact_gelu, Activation::none}) {
        for (const RowCase& rows : part_rows) {
            SCOPED_TRACE(testing::Message() << "activation " << static_cast<int>(activation) << ", rows " << rows.rows);
            expect_conforms(
                [&](Rig& rig) {
                    rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
                    // These spreads take a good share of the values past the clamps.
                    op::GateUp gate_up{.input = rig.packed(input, 96, rig.random(size_t{96} * rows.rows, 4)),
                                       .up = random_linear(rig, q8_0, 160, 96, 3),
                                       .output = rig.activations(input, 160),
                                       .activation = activation};
                    if (is_gated(activation)) gate_up.gate = random_linear(rig, q4_0, 160, 96, 3);
                    rig.add(gate_up);
                    rig.watch("hidden", input, gate_up.output);
                    rig.run();
                },
                after_roundings(16));
        }
    }
}

TEST(Residuals, EndAProductWithItsBias) {
    std::vector<ResidualCase> cases = residual_cases;
    cases.emplace_back();
    for (const ResidualCase& test : cases) {
        for (const RowCase& rows : part_rows) {
            expect_conforms(
                [&](Rig& rig) {
                    rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
                    const op::ProjectAdd product{rig.packed(input, 64, rig.random(size_t{64} * rows.rows)),
                                                 random_linear(rig, q8_0, 96, 64, test.scale == 1 ? 1 : 0),
                                                 random_residual(rig, 96, test)};
                    rig.add(product);
                    run_and_watch(rig, product.residual);
                },
                after_roundings(6));
        }
    }
}

TEST(Residuals, StandAloneAndEndAReduction) {
    // Wider than a block's threads take at once.
    constexpr int32_t width = 2112;
    for (const ResidualCase& test : residual_cases) {
        expect_conforms(
            [&](Rig& rig) {
                rig.set_batch(RowKind::generated, {{3}}, 1);
                const auto random_rows = [&] { return rig.plain(width, rig.random(size_t{3} * width)); };
                for (const bool adds : {true, false}) {
                    const op::Norm norm{random_residual(rig, width, test), adds ? random_rows() : Address{}};
                    rig.add(norm);
                    run_and_watch(rig, norm.residual);
                }
                const op::Reduce reduce{
                    {random_rows(), random_rows(), random_rows()}, 3, random_rows(), random_residual(rig, width, test)};
                rig.add(reduce);
                rig.watch("spent", reduce.spent, width, 3);
                run_and_watch(rig, reduce.residual);
            },
            after_roundings(2));
    }
}

TEST(Residuals, ScaleTheWholeStreamAfterTheNormedResultIsAdded) {
    const Table stream = results_on(tested_device(), [](Rig& rig) {
        rig.set_batch(RowKind::generated, {{1}});
        const op::Norm norm{{.stream = rig.plain(32, std::vector(32, 5.0F)),
                             .normed = {{}, 32},
                             .post_norm = {rig.upload(std::vector(32, 3.0F))},
                             .scale = 0.25F},
                            rig.plain(32, std::vector(32, -16.0F))};
        rig.add(norm);
        run_and_watch(rig, norm.residual);
    })[0];
    for (const float value : stream.values) EXPECT_NEAR(value, (5 - 3) * 0.25, 1e-6);
}

/// Runs the router, and makes a result of every expert's weight, with the shared one's last.
void add_routed_weights(Rig& rig, const op::Router& router, const std::vector<float>& inputs) {
    const int32_t choices = router.used + 1;
    const op::Route route{rig.packed(input, router.linear.matrix.columns, inputs), router, rig.plain(2 * choices)};
    rig.add(route);
    rig.run();
    const auto chosen = rig.download<op::Choice>(route.choices, size_t{1} * rig.rows() * choices);
    Table weights{"weights", router.experts() + 1};
    weights.values.resize(size_t{1} * rig.rows() * weights.width);
    for (size_t i = 0; i < chosen.size(); ++i) {
        const int32_t first = i % choices == size_t{1} * router.used ? router.experts() : 0;
        weights.values.at(i / choices * weights.width + first + chosen[i].expert) = chosen[i].weight;
    }
    rig.results.push_back(weights);
}

/// The weights are those of transformers 5.27's routers for gpt-oss, Nemotron-H, Gemma 4 and Qwen3-MoE.
TEST(Routers, AgreeWithTransformers) {
    const std::vector<float> expected[]{{0, 0.5621765F, 0.4378235F, 0, 1},
                                        {1.7457336F, 0.7542663F, 0, 0, 1},
                                        {0, 0, 0.1697947F, 0.2406160F, 1},
                                        {0, 0, 0.5729727F, 0.2706531F, 1}};
    for (Device* device : {&reference_device(), &tested_device()}) {
        const std::vector<Table> found = results_on(*device, [](Rig& rig) {
            rig.set_batch(RowKind::generated, {{1}});
            std::vector logits{0.5F, -1.0F, 2.0F, 1.25F};
            logits.resize(32);
            const Matrix matrix = copying_matrix(rig, 4, 32);
            const Address vector = rig.upload(std::vector{1.0F, 3.5F, 0.25F, 0.75F});
            const op::Router routers[]{{{matrix, vector}, 2},
                                       {{matrix}, 2, op::Scoring::sigmoid, vector, true, 2.5F},
                                       {.linear = {matrix}, .used = 2, .expert_scales = vector},
                                       {.linear = {matrix}, .used = 2, .renormalises = false}};
            for (const op::Router& router : routers) add_routed_weights(rig, router, logits);
        });
        for (size_t family = 0; family < std::size(expected); ++family) {
            for (size_t i = 0; i < expected[family].size(); ++i)
                EXPECT_NEAR(found[family].values[i], expected[family][i], 1e-5) << "family " << family;
        }
    }
}

TEST(Routers, ChooseAmongManyExperts) {
    // More than a block has threads, and no multiple of 4.
    constexpr int32_t experts = 301;
    constexpr int32_t width = 320;
    for (const RowCase& rows : {part_rows[1], part_rows[2]}) {
        expect_conforms(
            [&](Rig& rig) {
                rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
                const std::vector<float> inputs = rig.random(size_t{width} * rows.rows);
                const Matrix matrix = copying_matrix(rig, experts, width);
                const Matrix gate = copying_matrix(rig, 1, width);
                const Address bias = rig.upload(rig.random(experts));
                const Address scales = rig.upload(rig.random(experts, 0.2F, 1));
                const Address small_bias = rig.upload(rig.random(experts, 0.01F));
                // As in Nemotron, these differ by less than 16-bit floats of their size could tell.
                std::vector<float> near_48 = rig.random(experts, 0.05F);
                for (float& value : near_48) value += 48;
                const Address large_bias = rig.upload(near_48);
                using enum op::Scoring;
                const op::Router routers[]{{{matrix}, 8},
                                           {{matrix, bias}, 4, softmax, {}, false, 1.5F, scales, gate},
                                           {{matrix}, 6, softmax, small_bias},
                                           {{matrix}, 22, sigmoid, large_bias, true, 5},
                                           {{matrix, bias}, op::max_used_experts, sigmoid, {}, false}};
                for (const op::Router& router : routers) add_routed_weights(rig, router, inputs);
            },
            1e-5);
    }
}

struct NetworkCase {
    int32_t inner = 0;  ///< 0 if it is absent
    Activation activation = Activation::swiglu;
    TensorType type = q8_0;
    float bias_spread = 0;
};

struct MixtureCase {
    const char* name;
    int32_t width;
    NetworkCase routed;
    NetworkCase shared;
    ResidualCase residual;
};

op::FeedForward random_networks(Rig& rig, int32_t count, int32_t width, const NetworkCase& test) {
    if (test.inner == 0) return {};
    op::FeedForward stack{.up = random_linear(rig, test.type, count * test.inner, width, test.bias_spread),
                          .down = random_linear(rig, test.type, count * width, test.inner, test.bias_spread),
                          .activation = test.activation};
    if (is_gated(test.activation))
        stack.gate = random_linear(rig, test.type, count * test.inner, width, test.bias_spread);
    return stack;
}

/// The batch's rows are the last of `all_rows`.
void run_mixture(Rig& rig, const MixtureCase& test, const RowCase& rows, int32_t all_rows, bool on_host = false) {
    constexpr int32_t count = 6;
    constexpr int32_t used = 2;
    rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
    const std::vector<float> inputs = rig.random(size_t{1} * all_rows * test.width);
    const op::Route route{
        rig.packed(input, test.width, {inputs.end() - ptrdiff_t{rows.rows} * test.width, inputs.end()}),
        {{copying_matrix(rig, count, test.width)}, used},
        rig.plain(2 * used + 2)};
    op::Experts experts{route.input, route.choices, count, used};
    experts.shared = random_networks(rig, 1, test.width, test.shared);
    rig.keeps_on_host = on_host;
    experts.routed = random_networks(rig, count, test.width, test.routed);
    experts.residual = {.stream = rig.plain(test.width, std::vector(size_t{1} * rows.rows * test.width, 0.0625F)),
                        .next_norm = rig.norm(test.width),
                        .normed = route.input,
                        .post_norm = test.residual.post_norm ? rig.norm(test.width) : op::NormWeights{},
                        .scale = test.residual.scale};
    rig.add(route);
    rig.add(experts);
    run_and_watch(rig, experts.residual);
}

const MixtureCase biased_mixture{"gpt_oss", 96, {160, Activation::clamped_swiglu, mxfp4, 1}};
const MixtureCase mixture_cases[]{
    {"no_shared", 96, {64}},
    biased_mixture,
    {"nemotron", 96, {96, Activation::relu_squared}, {192, Activation::relu_squared}},
    {"gemma", 96, {96, Activation::geglu}, {}, {true, 0.75F}},
    {"ungated_alike", 96, {96, Activation::relu_squared}, {96, Activation::relu_squared, q4_0}},
    {"narrower_biased_shared", 96, {160}, {32, Activation::geglu, q8_0, 1}, {true}},
    {"shared_alone", 96, {}, {96, Activation::swiglu, q8_0, 1}},
    {"width_32", 32, {64}, {64, Activation::swiglu, f16}},
    {"width_64", 64, {32, Activation::swiglu, f16}, {32}}};

class Mixtures : public testing::TestWithParam<MixtureCase> {};

TEST_P(Mixtures, Conform) {
    for (const RowCase& rows : {RowCase{RowKind::generated, 5, 3}, part_rows[2]}) {
        SCOPED_TRACE(rows.rows);
        expect_conforms([&](Rig& rig) { run_mixture(rig, GetParam(), rows, rows.rows); }, after_roundings(24));
    }
}

TEST_P(Mixtures, KeepARowsBitsInAnyBatch) {
    const auto last_row_among = [](int32_t rows) {
        const Table stream = results_on(tested_device(), [&](Rig& rig) {
            run_mixture(rig, GetParam(), {RowKind::generated, rows, 0}, 9);
        })[0];
        return std::vector(stream.values.end() - stream.width, stream.values.end());
    };
    EXPECT_EQ(last_row_among(9), last_row_among(1));
}

INSTANTIATE_TEST_SUITE_P(Parts, Mixtures, testing::ValuesIn(mixture_cases),
                         [](const auto& named) { return std::string(named.param.name); });

TEST(Experts, KeepTheirBiasesWhenStreamedFromTheHost) {
    expect_conforms([](Rig& rig) { run_mixture(rig, biased_mixture, part_rows[2], part_rows[2].rows, true); },
                    after_roundings(24));
}

}  // namespace
}  // namespace quern::test
