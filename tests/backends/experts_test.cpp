#include <gtest/gtest.h>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum RowKind;
using enum TensorType;

TEST(Experts, FewRows) {
    for (const RowCase& rows : {RowCase{generated, 1, 0}, {generated, 5, 3}}) expect_conforms(experts_check({rows}));
}

TEST(Experts, ManyRowsAndRaggedWidths) {
    expect_conforms(experts_check({{prompt, 67, 5}, 96, 160, 7, 3, {iq4_nl, q5_0, f16}}));
}

TEST(Experts, AnExpertWithSeveralPiecesOfRows) {
    expect_conforms(experts_check({{prompt, 330, 54}, 96, 32, 3, 1, {q4_0, q8_0, q4_0}}));
}

TEST(Experts, StreamedFromTheHost) {
    expect_conforms(experts_check({{prompt, 70, 0}, 128, 64, 4, 2, {q4_0, nvfp4, q8_0}, true}));
}

TEST(Experts, AGeneratedRowDoesNotDependOnItsBatch) {
    const auto last_row_among = [](int32_t rows) {
        const Table normed = results_on(tested_device(), [&](Rig& rig) {
                                 mix_experts(rig, {{generated, rows, 0}}, 16);
                             }).back();
        return std::vector(normed.values.end() - normed.width, normed.values.end());
    };
    EXPECT_EQ(last_row_among(11), last_row_among(1));
}

TEST(Experts, LargeRowsOfThe35B) {
    expect_conforms(experts_check({{generated, 3, 1}, 2048, 512, 256, 8}));
    expect_conforms(experts_check({{prompt, 66, 62}, 2048, 512, 80, 8, {q4_k, q6_k, q8_0}, true}));
}

}  // namespace
}  // namespace quern::test
