#include "engine/planning/streaming_batch.h"

#include <gtest/gtest.h>

namespace quern::test {
namespace {

int32_t batch_for(uint64_t streamed_gib, uint64_t card_gib, uint64_t host_gib) {
    return streaming_batch(streamed_gib * gibibyte, card_gib * gibibyte, host_gib * gibibyte);
}

TEST(StreamingBatch, GrowsWithTheWeightsOnTheHost) {
    EXPECT_EQ(batch_for(18, 15, 120), 2048);
    EXPECT_EQ(batch_for(42, 15, 120), 4096);
    EXPECT_EQ(batch_for(75, 15, 120), 8192);
}

TEST(StreamingBatch, LeavesRoomOnASmallCardAndAFullHost) {
    EXPECT_EQ(batch_for(75, 11, 120), 4096);
    EXPECT_EQ(batch_for(75, 7, 120), 2048);
    EXPECT_EQ(batch_for(58, 15, 62), 2048);
}

}  // namespace
}  // namespace quern::test
