#pragma once

#include <string_view>

#include "chat/sampling_options.h"

/// llama-server's lists of samplers. Quern's order is fixed, so a list is an Error unless it gives the same results.
namespace quern {

/// Such as "top_k;top_p;temperature".
Samplers parse_sampler_names(std::string_view text);
/// Such as "kpt".
Samplers parse_sampler_letters(std::string_view text);

}  // namespace quern
