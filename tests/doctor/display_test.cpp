#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "base/system.h"
#include "support/scratch.h"

namespace quern::test {
namespace {

TEST(Hardware, ACardDrivesADisplayIfAnyConnectorIsInUse) {
    const Scratch scratch;
    const auto add = [&](const std::string& connector, const char* status) {
        std::filesystem::create_directories(scratch.path(connector));
        std::ofstream(scratch.path(connector + "/status")) << status << "\n";
    };
    add("0000:03:00.0/drm/card0/card0-DP-1", "disconnected");
    add("0000:03:00.0/drm/card0/card0-DP-2", "connected");
    add("0000:04:00.0/drm/card1/card1-DP-3", "disconnected");
    EXPECT_EQ(drives_display("0000:03:00.0", scratch.path("")), true);
    EXPECT_EQ(drives_display("0000:04:00.0", scratch.path("")), false);
    EXPECT_EQ(drives_display("0000:05:00.0", scratch.path("")), std::nullopt);
    EXPECT_EQ(drives_display("", scratch.path("")), std::nullopt);
}

}  // namespace
}  // namespace quern::test
