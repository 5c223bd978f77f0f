#pragma once

#include <string>

namespace quern::lab {

/// The version, and the commit at which the build was configured.
std::string build_name();

/// The script that builds a back end, if this program lies in a checkout. Otherwise it is empty.
std::string backend_builder();

}  // namespace quern::lab
