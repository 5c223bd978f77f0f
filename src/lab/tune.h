#pragma once

#include <string>

#include "app/flag_values.h"
#include "lab/lane.h"

namespace quern::lab {

/// Searches the settings that `fixed` leaves open for the shortest turn, and saves them as a preset. It prints each
/// trial, and keeps them so that it can go on after an interruption.
void tune(const Lane& lane, const FlagValues& fixed, const std::string& preset, bool tries_q4_cache);

}  // namespace quern::lab
