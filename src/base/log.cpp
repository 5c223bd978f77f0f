#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <algorithm>
#include <array>
#include <deque>
#include <mutex>

namespace quern::log {
namespace {

constexpr size_t kept_lines = 1000;

std::mutex kept_mutex;
std::deque<Line> kept;

spdlog::logger& logger() {
    static const auto instance = [] {
        auto created = spdlog::stderr_color_mt("quern");
        created->set_pattern("%H:%M:%S %^%l%$ %v");
        return created;
    }();
    return *instance;
}

spdlog::level::level_enum native(Level level) {
    using namespace spdlog::level;
    constexpr std::array levels{spdlog::level::debug, spdlog::level::info, warn, err, off};
    return levels.at(static_cast<size_t>(level));
}

}  // namespace

void set_level(Level lowest_shown) {
    logger().set_level(native(lowest_shown));
}

void write(Level level, std::string_view message) {
    logger().log(native(level), spdlog::string_view_t(message.data(), message.size()));
    if (!logger().should_log(native(level))) return;
    const std::lock_guard lock(kept_mutex);
    kept.push_back({kept.empty() ? 1 : kept.back().number + 1, level, std::time(nullptr), std::string(message)});
    if (kept.size() > kept_lines) kept.pop_front();
}

std::vector<Line> lines_after(uint64_t number) {
    const std::lock_guard lock(kept_mutex);
    return {std::ranges::upper_bound(kept, number, {}, &Line::number), kept.end()};
}

}  // namespace quern::log
