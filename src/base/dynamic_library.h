#pragma once

#include <string>
#include <string_view>

namespace quern {

std::string executable_path();
/// Beside the program in a build or a zip, and in lib/quern once it is installed.
std::string plugin_path(std::string_view name);

/// Loads the library at `path` for the life of the process, and returns the address of `symbol` in it.
void* load_symbol(const std::string& path, const char* symbol);

}  // namespace quern
