#include "backends/gpu/runtime.h"

#include <chrono>

namespace quern::gpu {

std::function<void()> Runtime::capture(std::span<const Launch> launches) {
    return [this, kept = std::vector(launches.begin(), launches.end())] {
        for (const Launch& launch : kept) start(launch);
    };
}

std::vector<double> Runtime::time(std::span<const Launch> launches) {
    std::vector<double> seconds;
    mark()();
    for (const Launch& launch : launches) {
        const auto before = std::chrono::steady_clock::now();
        start(launch);
        mark()();
        seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - before).count());
    }
    return seconds;
}

}  // namespace quern::gpu
