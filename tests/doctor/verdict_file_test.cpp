#include "doctor/verdict_file.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "support/scratch.h"

namespace quern::test {
namespace {

TEST(FaultyKernels, ACorrectionCountsOnlyWhereItsBackEndHasBeenUsed) {
    const Scratch folder;
    setenv("XDG_CACHE_HOME", folder.path("").c_str(), 1);
    constexpr auto corrected = std::to_array<doctor::Correction>({{"", "all"}, {"HIP", "hip"}, {"Vulkan", "vulkan"}});
    EXPECT_EQ(doctor::faulty_kernels(corrected), std::vector<std::string>{"all"});
    std::filesystem::create_directories(folder.path("quern/devices"));
    std::ofstream(folder.path("quern/devices/Vulkan1.json")) << "{}";
    EXPECT_EQ(doctor::faulty_kernels(corrected), (std::vector<std::string>{"all", "vulkan"}));
    unsetenv("XDG_CACHE_HOME");
}

}  // namespace
}  // namespace quern::test
