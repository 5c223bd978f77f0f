#pragma once

#include <string>

#include "lab/client.h"

/// A run is a lane's repetitions on one server, as History stores it.
namespace quern::lab {

/// On a server of its own, whose context is the lane's unless the flags give one.
Json run_lane(const Lane& lane, FlagValues flag_values, int32_t repetitions);
Json run_lane(const Lane& lane, const Endpoint& endpoint, int32_t repetitions);
/// `model` is ChildServer::describe.
Json make_run(const Lane& lane, const FlagValues& flag_values, const Json& model, const Json& samples);

/// The second as a multiple of the first, with 95% intervals by Welch's method. Unlike lanes are an Error.
Json compare_runs(const Json& first, const Json& second);

/// csv, jsonl or localmaxxing.
std::string export_runs(const Json& runs, std::string_view format);
Json localmaxxing_payload(const Json& run);
std::string run_line(const Json& run);

}  // namespace quern::lab
