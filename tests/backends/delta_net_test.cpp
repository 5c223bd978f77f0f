#include <gtest/gtest.h>

#include "support/devices.h"

namespace quern::test {
namespace {

void expect_delta_net_conforms(RowKind kind, const std::vector<SpanCase>& spans, int32_t key_heads = 2,
                               int32_t value_heads = 6) {
    expect_conforms(delta_net_check(kind, spans, key_heads, value_heads));
}

TEST(DeltaNet, GeneratedRows) {
    expect_delta_net_conforms(RowKind::generated, {{1, 9}, {1, 0}, {2, 0}, {19, 40}});
}

TEST(DeltaNet, PromptsAroundChunkEdges) {
    expect_delta_net_conforms(RowKind::prompt, {{64, 0}, {1, 5}, {65, 100}, {2, 0}});
    expect_delta_net_conforms(RowKind::prompt, {{63, 7}, {17, 0}}, 1, 3);
    expect_delta_net_conforms(RowKind::prompt, {{200, 3}}, 1, 1);
}

TEST(DeltaNet, GeneratedRowsDoNotDependOnHowTheyAreBatched) {
    const auto after_batches_of = [](int32_t size) {
        const auto results = results_on(tested_device(), [&](Rig& rig) {
            rig.set_batch(RowKind::generated, {{size, 5}});
            DeltaMixer mixer(rig, 1, 3, 1);
            for (int32_t done = 0; done < 18; done += size) {
                mixer.run(rig);
                rig.continue_batch({size});
            }
        });
        const Table& outputs = results[results.size() - 2];
        return std::pair(std::vector(outputs.values.end() - outputs.width, outputs.values.end()),
                         results.back().values);
    };
    const auto singly = after_batches_of(1);
    EXPECT_TRUE(after_batches_of(3) == singly);
    EXPECT_TRUE(after_batches_of(18) == singly);
}

TEST(DeltaNet, LargeHeadsOfThe27B) {
    expect_delta_net_conforms(RowKind::prompt, {{333, 64}, {70, 0}}, 16, 48);
}

}  // namespace
}  // namespace quern::test
