#include <gtest/gtest.h>

#include <cmath>

#include "base/arithmetic.h"
#include "support/devices.h"

namespace quern::test {
namespace {

using enum ActivationRole;
using enum TensorType;

/// The input, the weights' scales, the weights and the output may each be rounded. E4M3 has 4 significant bits.
double product_tolerance(int products = 1) {
    return after_roundings(4 * products) * (chosen_device().options.products == Products::fp8 ? 8 : 1);
}

const std::vector<RowCase> row_cases{{RowKind::generated, 1, 0},
                                     {RowKind::generated, 5, 3},
                                     {RowKind::generated, 13, 3},
                                     {RowKind::prompt, 35, 29},
                                     {RowKind::prompt, 67, 5}};

/// A few values lie far past f16's range, as in real models.
std::vector<float> with_outliers(std::vector<float> values) {
    for (size_t i = 7; i < values.size(); i += 1531) values[i] *= 0x1p18F;
    return values;
}

class EveryType : public testing::TestWithParam<TensorTypeInfo> {
protected:
    static TensorType type() { return GetParam().type; }
    /// Not a whole number of any back end's panels, where the type allows.
    static int32_t columns() { return round_up(608, GetParam().block_values); }
};

TEST_P(EveryType, Embeds) {
    expect_conforms(
        [](Rig& rig) {
            rig.set_batch(RowKind::prompt, {{37}}, 3);
            for (int32_t row = 0; row < rig.rows(); ++row) rig.batch_rows()[row].token = row * 7 % 37;
            const Address residual = rig.plain(columns());
            rig.add(op::Embed{rig.matrix(type(), 37, columns()), residual});
            rig.watch("residual", residual, columns(), rig.rows());
            rig.run();
        },
        after_roundings(2));
}

void expect_projection_conforms(TensorType type, int32_t columns, const RowCase& rows, bool plants_outliers) {
    SCOPED_TRACE(testing::Message() << rows.rows << (plants_outliers ? " rows with outliers" : " rows"));
    expect_conforms(
        [&](Rig& rig) {
            rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
            const std::vector<float> values = rig.random(size_t{1} * rig.rows() * columns);
            const op::Project project{rig.packed(input, columns, plants_outliers ? with_outliers(values) : values),
                                      {rig.matrix(type, 77, columns)},
                                      1,
                                      rig.activations(output, 77)};
            rig.add(project);
            rig.watch("output", output, project.output);
            rig.run();
        },
        product_tolerance());
}

TEST_P(EveryType, Projects) {
    for (const RowCase& rows : row_cases) {
        // An outlier hides the other columns of its row, and the first row has one. In a larger batch most have none.
        expect_projection_conforms(type(), columns(), rows, true);
        if (rows.kind == RowKind::generated) expect_projection_conforms(type(), columns(), rows, false);
    }
}

INSTANTIATE_TEST_SUITE_P(Products, EveryType, testing::ValuesIn(tensor_types),
                         [](const auto& named) { return std::string(named.param.name); });

void expect_feed_forward_conforms(const RowCase& rows, int32_t width, int32_t inner,
                                  const std::vector<TensorType>& types) {
    Check check = feed_forward_check(rows, width, inner, types);
    check.tolerance = product_tolerance(4);
    expect_conforms(check);
}

TEST(Products, FeedForwardWithMixedTypes) {
    for (const RowCase& rows : row_cases) expect_feed_forward_conforms(rows, 256, 512, {q4_k, q3_k, q6_k});
}

TEST(Products, FeedForwardWithRaggedWidths) {
    for (const RowCase& rows : row_cases) expect_feed_forward_conforms(rows, 96, 288, {q4_0, q4_0, q5_1});
}

TEST(Products, FeedForwardStreamedFromTheHost) {
    Check check = feed_forward_check({RowKind::prompt, 67, 5}, 256, 256, {q4_k, iq2_s, q6_k});
    check.scenario = [scenario = check.scenario](Rig& rig) {
        rig.keeps_on_host = true;
        scenario(rig);
    };
    expect_conforms(check);
}

TEST(Products, MoreRowsThanOneBandOfBlocks) {
    expect_projection_conforms(q8_0, 32, {RowKind::prompt, 2200, 104}, false);
}

/// One block of channels is too little to fill any device, so a GPU splits this depth, and the last split is short.
TEST(Products, PromptsOfEveryHeightOfBlock) {
    for (const RowCase& rows : {RowCase{RowKind::prompt, 9, 7},
                                {RowKind::prompt, 17, 15},
                                {RowKind::prompt, 61, 3},
                                {RowKind::prompt, 129, 63}})
        expect_projection_conforms(q4_0, 4128, rows, false);
}

void expect_joined_prompt_conforms(int32_t columns, int32_t quantised_rows, int32_t float_rows) {
    expect_conforms(
        [&](Rig& rig) {
            rig.set_batch(RowKind::prompt, {{35}}, 29);
            const op::Project project{rig.packed(input, columns, rig.random(size_t{1} * rig.rows() * columns)),
                                      {rig.matrix(q4_0, quantised_rows, columns), rig.matrix(f32, float_rows, columns)},
                                      2,
                                      rig.activations(output, quantised_rows + float_rows)};
            rig.add(project);
            rig.watch("output", output, project.output);
            rig.run();
        },
        product_tolerance());
}

/// A GPU cuts the depth of the last blocks more finely: those of floats, and those that would start another wave.
TEST(Products, PromptsWhoseLastBlocksAreSplitApart) {
    expect_joined_prompt_conforms(1312, 400, 6);
    expect_joined_prompt_conforms(1312, 1592, 40);
}

/// An H100 runs 132 or 396 of these blocks at once.
TEST(Products, LargePromptsWithOneBlockPastAWave) {
    expect_joined_prompt_conforms(2080, 396 * 128 + 40, 6);
}

TEST(Products, ANanReachesTheOutputOfItsRowAlone) {
    if (tested_device().info().kind != DeviceKind::cpu) GTEST_SKIP() << "a GPU's compiler need not keep NaN";
    const auto results = results_on(tested_device(), [](Rig& rig) {
        rig.set_batch(RowKind::generated, {{2}});
        std::vector<float> values = rig.random(128);
        values[5] = std::nanf("");
        const op::Project project{
            rig.packed(input, 64, values), {rig.matrix(q4_0, 1, 64)}, 1, rig.activations(output, 1)};
        rig.add(project);
        rig.watch("output", output, project.output);
        rig.run();
    });
    EXPECT_TRUE(std::isnan(results[0].values[0]));
    EXPECT_TRUE(std::isfinite(results[0].values[1]));
}

TEST(Products, NormAddsItsAddendFirst) {
    expect_conforms(
        [](Rig& rig) {
            rig.set_batch(RowKind::generated, {{3}}, 1);
            const op::Norm norm{{rig.plain(96, rig.random(288)), rig.norm(96), rig.activations(input, 96)},
                                rig.plain(96, rig.random(288))};
            rig.add(norm);
            rig.watch("residual", norm.residual.stream, 96, 3);
            rig.watch("normed", input, norm.residual.normed);
            rig.run();
        },
        after_roundings(2));
}

TEST(Products, NormKeepsTheRangeOfF32) {
    expect_conforms(
        [](Rig& rig) {
            rig.set_batch(RowKind::generated, {{3}});
            const Address residual = rig.plain(256, rig.random(768, 1e7F));
            const Activations normed = rig.activations(input, 256);
            rig.add(op::ProjectAdd{rig.packed(input, 64, rig.random(192, 1e7F)),
                                   {rig.matrix(q8_0, 256, 64)},
                                   {residual, rig.norm(256), normed}});
            rig.watch("normed", input, normed);
            rig.run();
        },
        product_tolerance());
}

TEST(Products, HeadMayHaveNoNorm) {
    expect_operation_conforms(op::Head{.matrix = {{}, TensorType::q8_0, 96, 256}});
}

TEST(Products, HeadTakesTheOutputRows) {
    for (const auto& outputs : {std::vector{69}, std::vector{3, 0, 69}, std::vector<int32_t>(21, 5)}) {
        expect_conforms(
            [&](Rig& rig) {
                rig.set_batch(RowKind::prompt, {{70}}, 2, outputs);
                const op::Head head{rig.plain(256, rig.random(size_t{70} * 256)), rig.norm(256),
                                    rig.matrix(q6_k, 301, 256), rig.plain(256), rig.plain(301)};
                rig.add(head);
                rig.watch("hidden", head.hidden, 256, static_cast<int32_t>(outputs.size()));
                rig.watch("logits", head.logits, 301, static_cast<int32_t>(outputs.size()));
                rig.run();
            },
            product_tolerance());
    }
}

void expect_feed_forward_keeps_bits(int32_t width, int32_t inner, const std::vector<TensorType>& types,
                                    const std::vector<int32_t>& batches) {
    const auto last_row_among = [&](int32_t rows) {
        const auto results = results_on(tested_device(), [&](Rig& rig) {
            rig.set_batch(RowKind::generated, {{rows}});
            const std::vector<float> all = rig.random(size_t{max_generated_rows} * width);
            feed_forward(rig, width, inner, types, {all.end() - ptrdiff_t{width} * rows, all.end()});
        });
        return std::vector(results.back().values.end() - results.back().width, results.back().values.end());
    };
    const std::vector<float> alone = last_row_among(1);
    for (const int32_t rows : batches) EXPECT_EQ(last_row_among(rows), alone) << rows;
}

TEST(Products, AGeneratedRowDoesNotDependOnItsBatch) {
    expect_feed_forward_keeps_bits(768, 512, {q4_0, q4_k, q6_k}, {2, 8, 11, 37});
}

/// The last product has nine panels, which do not go evenly among its splits.
TEST_P(EveryType, LargeBatchesKeepAGeneratedRowsBits) {
    expect_feed_forward_keeps_bits(256, 2304, {q4_0, type(), type()}, {13, 19});
}

/// Hopper's blocks then take several tiles, and their teams several splits in turn.
TEST(Products, LargeLayersKeepAGeneratedRowsBits) {
    if (!chosen_device().name.starts_with("CUDA")) GTEST_SKIP() << "it would take an emulated GPU too long";
    expect_feed_forward_keeps_bits(5120, 17408, {q4_0, q4_k, q8_0}, {16, 32, 50});
    // Six teams with these panels fill Hopper's shared memory to the byte.
    expect_feed_forward_keeps_bits(256, 1536, {q4_0, q4_0, q4_1}, {32});
}

/// The depth is an odd number of runs, of which each split has several. Floats and quantised rows take different
/// kernels.
TEST(Products, AGeneratedRowOfJoinedMatricesDoesNotDependOnItsBatch) {
    constexpr int32_t columns = 4128;
    const auto last_row_among = [](int32_t rows) {
        const auto results = results_on(tested_device(), [&](Rig& rig) {
            rig.set_batch(RowKind::generated, {{rows}});
            const std::vector<float> all = rig.random(size_t{max_generated_rows} * columns);
            const op::Project project{
                rig.packed(input, columns, {all.end() - ptrdiff_t{columns} * rows, all.end()}),
                {rig.matrix(q5_1, 48, columns), rig.matrix(iq4_nl, 32, columns), rig.matrix(f32, 6, columns)},
                3,
                rig.activations(output, 86)};
            rig.add(project);
            rig.watch("output", output, project.output);
            rig.run();
        });
        return std::vector(results.back().values.end() - results.back().width, results.back().values.end());
    };
    const std::vector<float> alone = last_row_among(1);
    for (const int32_t rows : {3, 7, 19}) EXPECT_EQ(last_row_among(rows), alone) << rows;
}

TEST_P(EveryType, LargeFeedForward) {
    expect_feed_forward_conforms({RowKind::prompt, 300, 20}, 768, 1280, {type(), type(), type()});
}

TEST(Products, LargePromptsInTallBlocks) {
    for (const int32_t rows : {250, 380, 700})
        expect_projection_conforms(q4_k, 2304, {RowKind::prompt, rows, round_up(rows, 64) - rows}, false);
}

/// From 512 rows, the GEMM's second tile shape has blocks of 256. The last one here has 18 rows.
constexpr RowCase past_two_tallest_blocks{RowKind::prompt, 530, 46};

TEST_P(EveryType, LargePromptsInTallestBlocks) {
    expect_projection_conforms(type(), columns(), past_two_tallest_blocks, true);
}

TEST(Products, LargePromptsInTallestBlocksWithRaggedWidths) {
    expect_feed_forward_conforms(past_two_tallest_blocks, 96, 288, {q4_0, q4_0, q5_1});
}

TEST(Products, LargeRowsOfThe27B) {
    expect_feed_forward_conforms({RowKind::generated, 2, 0}, 5120, 17408, {q4_0, q4_0, q4_1});
}

}  // namespace
}  // namespace quern::test
