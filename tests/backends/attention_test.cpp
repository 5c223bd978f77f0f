#include <gtest/gtest.h>

#include "support/devices.h"

namespace quern::test {
namespace {

using enum TensorType;

using Case = AttentionCase;

void expect_attention_conforms(const Case& test, bool twice = true) {
    expect_conforms(attention_check(test, twice));
}

void expect_same_bits_in_any_batch(const Case& test, int32_t past = 314) {
    const auto outputs_in_batches_of = [&](int32_t size) {
        std::vector<float> joined;
        for (const Table& table : results_on(tested_device(), [&](Rig& rig) {
                 rig.set_batch(RowKind::generated, {{size, past}});
                 const op::Attention attention = describe(rig, test);
                 for (int32_t done = 0; done < 12; done += size) {
                     attend(rig, attention, test, rig.random(size_t{1} * size * test.width()));
                     rig.continue_batch({size});
                 }
             })) {
            joined.insert(joined.end(), table.values.begin(), table.values.end());
        }
        return joined;
    };
    const std::vector<float> singly = outputs_in_batches_of(1);
    // Vulkan has a size of block for each of these, where the device has room for it.
    for (const int32_t size : {4, 6, 12})
        EXPECT_EQ(outputs_in_batches_of(size), singly) << size << " rows, with heads of " << test.head_size;
}

std::string name_of_type(const testing::TestParamInfo<TensorType>& named) {
    return std::string(type_info(named.param).name);
}

class EveryKvType : public testing::TestWithParam<TensorType> {
protected:
    static Case base() { return {.key_type = GetParam(), .value_type = GetParam()}; }
};

TEST_P(EveryKvType, AtPageEdges) {
    Case test = base();
    test.spans = {{1, 0}, {2, 62}, {1, 63}, {1, 64}, {4, 125}, {1, 15}, {1, 16}, {1, 321}};
    expect_attention_conforms(test);
    expect_attention_conforms(test.as_prompt({{65, 0}, {1, 127}, {11, 53}}));
}

TEST_P(EveryKvType, BesideAnotherType) {
    Case test = base();
    test.head_size = 256;
    test.value_type = q8_0;
    expect_attention_conforms(test);
    std::swap(test.key_type, test.value_type);
    test.heads = 2;
    expect_attention_conforms(test.as_prompt({{66, 30}}));
}

TEST_P(EveryKvType, DeepPast32768) {
    Case test = base();
    test.spans = {{2, 32768 + 63}};
    expect_attention_conforms(test, false);
}

TEST_P(EveryKvType, DeepPast131072) {
    Case test = base();
    test.heads = 2;
    test.spans = {{2, 131072 + 1}};
    expect_attention_conforms(test, false);
}

TEST_P(EveryKvType, LargePromptPast32768) {
    Case test = base();
    test.heads = 1;
    test.head_size = 128;
    expect_attention_conforms(test.as_prompt({{65, 32768 + 40}}), false);
}

INSTANTIATE_TEST_SUITE_P(Attention, EveryKvType, testing::Values(f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0),
                         name_of_type);

TEST(Attention, EveryHeadSize) {
    for (const int32_t size : {64, 96, 128, 256, 512}) {
        SCOPED_TRACE(size);
        const Case test{.heads = 4, .kv_heads = 2, .head_size = size, .key_type = q8_0, .value_type = q8_0};
        expect_attention_conforms(test);
        expect_attention_conforms(test.as_prompt({{66, 9}}));
    }
}

TEST(Attention, AnyGroupSize) {
    for (const int32_t heads : {1, 3, 7, 17}) {
        SCOPED_TRACE(heads);
        expect_attention_conforms({.spans = {{9, 60}, {1, 3}}, .heads = heads});
    }
}

TEST(Attention, WithBiasesAndEitherPairing) {
    for (const bool adjacent : {false, true}) {
        const Case test{.heads = 3, .kv_heads = 3, .qwen35 = false, .adjacent_pairs = adjacent};
        expect_attention_conforms(test);
        expect_attention_conforms(test.as_prompt({{70, 0}}));
    }
}

TEST(Attention, SinksWindowsAndSoftCaps) {
    for (Case test : {Case{.sinks = true}, Case{.soft_cap = 1.5F}, Case{.window = 1}, Case{.window = 100},
                      Case{.sinks = true, .soft_cap = 2, .window = 64}}) {
        SCOPED_TRACE(test.window);
        test.heads = 2;
        test.head_size = 128;
        test.spans = {{5, 700}, {1, 20}, {2, 127}};
        expect_attention_conforms(test);
        expect_attention_conforms(test.as_prompt({{80, 150}}));
    }
}

TEST(Attention, LongPromptsEndAndLookBackInTheMiddleOfTiles) {
    // Blocks of 128 queries need more than that for each span of the padded shape. Some take half a tile at a time.
    for (const Case& test : {Case{.head_size = 256, .key_type = q8_0, .value_type = bf16, .window = 75},
                             Case{.head_size = 128, .key_type = q5_0, .value_type = q4_1},
                             Case{.head_size = 96, .key_type = q4_0, .value_type = q5_1, .soft_cap = 2},
                             Case{.head_size = 64, .value_type = f32}}) {
        SCOPED_TRACE(test.head_size);
        expect_attention_conforms(test.as_prompt({{50, 100}}), false);
    }
}

TEST(Attention, EveryLayoutOfItsInput) {
    using enum op::KvSource;
    for (const Case& test :
         {Case{.heads = 4, .kv_heads = 2, .head_size = 512, .qwen35 = false, .kv_source = keys, .norms_values = true},
          Case{.heads = 4, .kv_heads = 2, .value_type = q8_0, .window = 30, .kv_source = cache},
          Case{.heads = 4, .kv_heads = 2, .gates_last = true, .rope_magnitude = 1.5F}}) {
        SCOPED_TRACE(static_cast<int>(test.kv_source));
        expect_attention_conforms(test);
        expect_attention_conforms(test.as_prompt({{66, 9}}));
    }
}

TEST(Attention, GeneratedRowsDoNotDependOnHowTheyAreBatched) {
    expect_same_bits_in_any_batch({.head_size = 256, .key_type = q8_0, .value_type = q8_0});
    // No unit multiplies these keys in integers.
    expect_same_bits_in_any_batch({.head_size = 256, .key_type = q5_1, .value_type = q8_0}, 60);
}

TEST(Attention, OnlyWmmaAndDpasGetTheFirstLoadsWiderBound) {
    DeviceChoice choice = chosen_device();
    if (choice.name.starts_with("HIP-")) {
        choice.options.set_level(KernelLevel::best);
        EXPECT_EQ(open_choice(choice)->info().rounds_queries, choice.name != "HIP-mma");
    }
    choice.options.set_level(KernelLevel::plain);
    EXPECT_FALSE(open_choice(choice)->info().rounds_queries);
}

/// The types of keys that WMMA and DPAS multiply in integers.
class IntegerKeys : public testing::TestWithParam<TensorType> {};

TEST_P(IntegerKeys, InEverySizeOfBlock) {
    for (const int32_t size : {64, 128, 256, 512}) {
        // With 6 queries a token, these take blocks of 16, 32 and 64, and fill none.
        for (const int32_t rows : {1, 3, 7}) {
            const Case test{.spans = {{rows, 126}}, .head_size = size, .key_type = GetParam(), .value_type = q8_0};
            expect_attention_conforms(test, false);
        }
    }
}

TEST_P(IntegerKeys, GiveTheSameBitsInAnyBatch) {
    for (const int32_t size : {128, 256, 512})
        expect_same_bits_in_any_batch({.head_size = size, .key_type = GetParam(), .value_type = q4_0}, 60);
}

TEST_P(IntegerKeys, MeetQueriesOfUnlikeSizes) {
    const Case test{.spans = {{1, 150}}, .head_size = 256, .key_type = GetParam(), .qwen35 = false};
    Check check = attention_check(test);
    check.scenario = [&](Rig& rig) {
        rig.set_batch(test.kind, test.spans);
        op::Attention attention = describe(rig, test);
        attention.bias = {};
        std::vector<float> inputs = rig.random(size_t{1} * rig.rows() * test.width());
        // The second query's values are subnormal in f16. The last has most of its size in one channel.
        const float sizes[]{0, 1e-6F, 0.1F, 0.5F, 1, 0.2F};
        for (int32_t i = 0; i < test.heads * test.head_size; ++i) inputs[i] *= sizes[i / test.head_size];
        inputs[5 * test.head_size + 77] = 16;
        attend(rig, attention, test, inputs);
    };
    expect_conforms(check);
}

TEST_P(IntegerKeys, PassTheFirstLoadWithOneHeadAndLargeScores) {
    // No other head averages out the rounding of this one's query.
    const op::Attention attention{
        .heads = 1, .rope = {.channels = 256, .magnitude = 1.25F}, .cache = {{}, GetParam(), q8_0, 1, 256}};
    expect_operation_conforms(attention, KernelFamily::attention);
}

INSTANTIATE_TEST_SUITE_P(Attention, IntegerKeys, testing::Values(q8_0, q4_0), name_of_type);

TEST(Attention, LargeHeadsOfThe27B) {
    Case test{.heads = 24, .kv_heads = 4, .head_size = 256, .key_type = q8_0, .value_type = q8_0};
    expect_attention_conforms(test.as_prompt({{200, 500}, {70, 0}}));
    test.heads = 6;
    test.kv_heads = 1;
    test.spans = {{3, 131072 + 62}};
    expect_attention_conforms(test, false);
}

}  // namespace
}  // namespace quern::test
