// The row operations of several devices and of the vision encoder.

#include <gtest/gtest.h>

#include <algorithm>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum ActivationRole;

TEST(Rows, AReductionAddsItsPartsAndClearsTheSpentOne) {
    for (const int32_t rows : {3, 70}) {
        expect_conforms(
            [&](Rig& rig) {
                constexpr int32_t width = 5120;
                rig.set_batch(rows == 3 ? RowKind::generated : RowKind::prompt, {{rows}}, 1);
                const auto random_rows = [&] { return rig.plain(width, rig.random(size_t{width} * rows)); };
                op::Reduce reduce{{},
                                  rows == 3 ? 3 : op::max_parts,
                                  random_rows(),
                                  {random_rows(), rig.norm(width), rig.activations(input, width)}};
                for (int32_t i = 0; i < reduce.count; ++i) reduce.parts[i] = random_rows();
                rig.add(reduce);
                rig.watch("residual", reduce.residual.stream, width, rows);
                rig.watch("spent", reduce.spent, width, rows);
                rig.watch("normed", input, reduce.residual.normed);
                rig.run();
            },
            after_roundings(2));
    }
}

TEST(Rows, LayerNormAndBothGelus) {
    for (const auto activation : {op::Activation::gelu, op::Activation::exact_gelu}) {
        expect_conforms(
            [&](Rig& rig) {
                constexpr int32_t width = 1152;
                constexpr int32_t rows = 70;
                rig.set_batch(RowKind::prompt, {{rows}}, 58);
                const op::LayerNorm norm{rig.plain(width, rig.random(width * rows, 1, 5)),
                                         rig.upload(rig.random(width)), rig.norm(width), rig.upload(rig.random(width)),
                                         rig.activations(input, width)};
                // The two forms are only further apart than a rounding in the negative tail, where the first row lies.
                std::vector<float> inputs = rig.random(width * rows, 2);
                std::fill_n(inputs.begin(), width, -4.0F);
                const op::Activate gelu{rig.packed(output, width, inputs), rig.upload(rig.random(width, 0.25F)),
                                        activation, rig.activations(input, width)};
                rig.add(norm);
                rig.add(gelu);
                rig.watch("residual", norm.residual, width, rows);
                rig.watch("normed", input, norm.output);
                rig.watch("gelu", input, gelu.output);
                rig.run();
            },
            after_roundings(2));
    }
}

}  // namespace
}  // namespace quern::test
