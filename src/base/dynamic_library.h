#pragma once

#include <string>

namespace quern {

/// The folder that holds the running program.
std::string executable_folder();
std::string executable_path();

/// Loads the library at `path` for the life of the process, and returns the address of `symbol` in it.
void* load_symbol(const std::string& path, const char* symbol);

}  // namespace quern
