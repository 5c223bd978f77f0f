#pragma once

#include <string>
#include <string_view>

namespace quern {

/// CUDA for CUDA0.
inline std::string backend_name(std::string_view device) {
    return std::string(device.substr(0, device.find_first_of("0123456789")));
}

}  // namespace quern
