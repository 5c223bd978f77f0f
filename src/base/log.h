#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

/// The log, on standard error. Prompts and keys never go into it.
namespace quern::log {

enum class Level { debug, info, warning, error, off };

void set_level(Level lowest_shown);
void write(Level level, std::string_view message);

struct Line {
    uint64_t number = 0;  ///< from 1
    Level level = Level::info;
    int64_t unix_time = 0;
    std::string text;
};
/// Of the last thousand that were shown, those after this one.
std::vector<Line> lines_after(uint64_t number);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
    write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
    write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
    write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
    write(Level::error, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace quern::log
