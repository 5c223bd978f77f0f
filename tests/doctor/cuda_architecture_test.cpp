#include <gtest/gtest.h>

#include <array>

#include "backends/cuda/architecture.h"

namespace quern::test {
namespace {

TEST(CudaArchitecture, ACardRunsTheNewestCodeThatItCan) {
    constexpr std::array all{80, 86, 89, 90, 120};
    EXPECT_EQ(gpu::architecture_for(61, all), 0);
    EXPECT_EQ(gpu::architecture_for(87, all), 86);
    EXPECT_EQ(gpu::architecture_for(90, all), 90);
    EXPECT_EQ(gpu::architecture_for(120, all), 120);
    EXPECT_EQ(gpu::architecture_for(130, all), 120);
}

TEST(CudaArchitecture, HoppersCodeServesNoOtherCard) {
    EXPECT_EQ(gpu::architecture_for(100, std::array{89, 90, 120}), 89);
    EXPECT_EQ(gpu::architecture_for(120, std::array{90}), 0);
    EXPECT_EQ(gpu::architecture_for(90, std::array{86}), 86);
}

}  // namespace
}  // namespace quern::test
