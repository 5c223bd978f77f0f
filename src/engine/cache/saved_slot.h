#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/engine.h"

/// A saved slot is one cached sequence in a file that the user names: the entries of its pages in order, and then that
/// of its snapshot.
namespace quern {

SlotTransfer export_sequence(PrefixCache& cache, std::span<const int32_t> tokens, const std::string& path);
/// Returns the sequence's tokens too.
SlotTransfer import_sequence(PrefixCache& cache, const std::string& path, std::vector<int32_t>& tokens);

}  // namespace quern
