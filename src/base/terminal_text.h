#pragma once

#include <string>
#include <string_view>

namespace quern {

/// Spells out whatever a terminal would obey, such as an escape as `\x1b`, so that the text is one harmless line.
std::string escape_controls(std::string_view text);

/// The same for running text, which keeps its line ends and tabs.
std::string escape_controls_in_lines(std::string_view text);

}  // namespace quern
