#include "base/progress_bar.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/system.h"
#include "base/terminal_text.h"

namespace quern {

ProgressBar::ProgressBar(std::string label, uint64_t total, Unit unit)
    : label_(std::move(label)),
      total_(std::max<uint64_t>(total, 1)),
      unit_(unit),
      terminal_(is_terminal(StandardStream::error)) {}

ProgressBar::~ProgressBar() {
    if (drawn_ && terminal_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::show(uint64_t done) {
    constexpr uint64_t width = 20;
    const auto now = std::chrono::steady_clock::now();
    if (now - last_ < std::chrono::milliseconds(terminal_ ? 100 : 3000)) return;
    last_ = now;
    drawn_ = true;
    const std::string bar(std::min(done, total_) * width / total_, '#');
    fmt::print(stderr, "{}{:.30} [{:<20}] {} of {}{}", terminal_ ? "\r\x1b[K" : "", escape_controls(label_), bar,
               unit_(done), unit_(total_), terminal_ ? "" : "\n");
}

}  // namespace quern
