#include "doctor/hardware.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "support/scratch.h"

namespace quern::test {
namespace {

TEST(Hardware, ACardThatNoBackEndOffersIsNamedWithItsFix) {
    const Scratch folder;
    const auto add = [&](const std::string& address, const char* kind, const char* vendor) {
        std::filesystem::create_directories(folder.path(address));
        std::ofstream(folder.path(address + "/class")) << kind << "\n";
        std::ofstream(folder.path(address + "/vendor")) << vendor << "\n";
    };
    add("0000:01:00.0", "0x030200", "0x10de");
    add("0000:03:00.0", "0x030000", "0x1002");
    add("0000:03:00.1", "0x040300", "0x1002");  // its sound
    add("0000:07:00.0", "0x030000", "0x1a03");  // a server's console
    const DeviceList list{{{.name = "CUDA0", .bus_address = "0000:01:00.0", .kind = DeviceKind::gpu}, {.name = "CPU"}}};
    const auto unused = doctor::unused_gpus(list, folder.path(""));
    ASSERT_EQ(unused.size(), 1U);
    EXPECT_EQ(unused[0].bus_address, "0000:03:00.0");
    EXPECT_NE(unused[0].fix.find("ROCm"), std::string::npos);
}

TEST(Hardware, OnlyTheBuiltBackEndOfACardsOwnVendorCountsAsFailed) {
    const Scratch folder;
    std::filesystem::create_directories(folder.path("0000:03:00.0"));
    std::ofstream(folder.path("0000:03:00.0/vendor")) << "0x1002\n";
    const DeviceInfo card{.name = "Vulkan0", .bus_address = "0000:03:00.0", .kind = DeviceKind::gpu};
    DeviceList list{{card}, {{"CUDA", "no driver", true}, {"HIP", "not built", false}}};
    EXPECT_EQ(doctor::failed_backend_for(card, list, folder.path("")), nullptr);
    list.missing[1].built = true;
    EXPECT_EQ(doctor::failed_backend_for(card, list, folder.path("")), &list.missing[1]);
}

}  // namespace
}  // namespace quern::test
