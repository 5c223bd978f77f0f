#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "base/host_memory.h"
#include "support/scratch.h"

namespace quern::test {
namespace {

class Container : public testing::Test {
protected:
    void write(const std::string& name, const char* text) const {
        std::filesystem::create_directories(std::filesystem::path(root_.path(name)).parent_path());
        std::ofstream(root_.path(name)) << text;
    }

    std::pair<int, int> total_and_available(const char* groups) const {
        write("proc/meminfo", "MemTotal: 10 kB\nMemFree: 1 kB\nMemAvailable: 8 kB\n");
        write("proc/self/cgroup", groups);
        const HostMemorySize size = host_memory_size(root_.path(""));
        return {size.total_bytes, size.available_bytes};
    }

private:
    Scratch root_;
};

TEST_F(Container, TheTightestGroupAboveTheProcessCounts) {
    write("sys/fs/cgroup/a/b/memory.max", "max\n");
    EXPECT_EQ(total_and_available("0::/a/b\n"), std::pair(10240, 8192));
    write("sys/fs/cgroup/a/memory.max", "5000\n");
    write("sys/fs/cgroup/a/memory.stat", "file 3000\nanon 1000\n");
    EXPECT_EQ(total_and_available("0::/a/b\n"), std::pair(5000, 4000));
    write("sys/fs/cgroup/memory.max", "4500\n");
    EXPECT_EQ(total_and_available("0::/\n"), std::pair(4500, 4500));
}

TEST_F(Container, TheFirstVersionMountsTheContainersOwnGroupAtTheTop) {
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n");
    write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\n");
    EXPECT_EQ(total_and_available("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"), std::pair(3000, 2500));
}

}  // namespace
}  // namespace quern::test
