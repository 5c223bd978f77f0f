#include <gtest/gtest.h>

#include <algorithm>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum TensorType;

/// Ends the trace.
bool traced_a_copy() {
    return std::ranges::any_of(tested_device().finish_trace(),
                               [](const KernelTrace& kernel) { return std::string_view(kernel.name) == "copy_kv"; });
}

struct Attended {
    std::vector<float> outputs;
    bool copied = false;
};

/// Without `least_queries`, it has no copy.
Attended attended(const AttentionCase& test, std::optional<int32_t> least_queries) {
    tested_device().start_trace();
    const std::vector<Table> tables = results_on(tested_device(), [&](Rig& rig) {
        rig.set_batch(test.kind, test.spans);
        op::Attention attention = describe(rig, test);
        if (least_queries) {
            attention = with_f16_copy(rig, attention);
            attention.f16_copy.least_queries = *least_queries;
        }
        attend(rig, attention, test, rig.random(size_t{1} * rig.rows() * test.width()));
    });
    return {tables.at(0).values, traced_a_copy()};
}

class KvCopy : public testing::Test {
protected:
    void SetUp() override {
        const DeviceChoice& choice = chosen_device();
        if (choice.name == "CPU" || choice.name == "Reference" ||
            choice.options[KernelFamily::attention].level == KernelLevel::plain)
            GTEST_SKIP() << "these kernels make no copy";
    }

    static void expect_same_bits(const AttentionCase& test) {
        const Attended direct = attended(test, std::nullopt);
        const Attended through_copy = attended(test, 0);
        EXPECT_FALSE(direct.copied);
        EXPECT_TRUE(through_copy.copied);
        EXPECT_EQ(through_copy.outputs, direct.outputs);
    }
};

// Each prompt has over 128 queries for a span, since with fewer some units multiply quantised keys in integers.

TEST_F(KvCopy, ChangesNoBitOfAnyType) {
    const std::pair<TensorType, TensorType> pairs[]{{q8_0, q4_0}, {q4_0, q5_1}, {q5_1, q8_0}, {q4_1, f32},
                                                    {q5_0, f16},  {bf16, q4_1}, {f32, q5_0}};
    for (const auto& [keys, values] : pairs) {
        SCOPED_TRACE(type_info(keys).name);
        expect_same_bits(AttentionCase{.heads = 2, .key_type = keys, .value_type = values}.as_prompt({{66, 61}}));
    }
}

TEST_F(KvCopy, ChangesNoBitOfAnyHeadSize) {
    for (const int32_t size : {96, 128, 256, 512}) {
        SCOPED_TRACE(size);
        const AttentionCase test{.heads = 2, .head_size = size, .key_type = q8_0, .value_type = q8_0};
        expect_same_bits(test.as_prompt({{66, 9}}));
    }
}

TEST_F(KvCopy, ServesEveryHeadAndSpan) {
    const AttentionCase test{.heads = 9, .kv_heads = 3, .key_type = q8_0, .value_type = q8_0};
    // On a small device, a block of the copy takes several tiles of the second span.
    expect_same_bits(test.as_prompt({{128, 0}, {1, 900}, {3, 62}}));
}

TEST_F(KvCopy, IsMadeOnlyForEnoughQueries) {
    const AttentionCase test{.heads = 2, .key_type = q8_0, .value_type = q8_0};
    EXPECT_TRUE(attended(test.as_prompt({{66, 9}}), 132).copied);
    EXPECT_FALSE(attended(test.as_prompt({{66, 9}}), 133).copied);
    EXPECT_FALSE(attended(test, 0).copied) << "for generated rows";
}

TEST_F(KvCopy, IsTriedAtTheFirstLoad) {
    const op::Attention attention{
        .heads = 2, .rope = {.channels = 64}, .cache = {{}, q5_1, q4_0, 1, 64}, .f16_copy = {.pages = {Buffer{1}}}};
    tested_device().start_trace();
    expect_operation_conforms(attention, KernelFamily::attention);
    EXPECT_TRUE(traced_a_copy());
}

}  // namespace
}  // namespace quern::test
