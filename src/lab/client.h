#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "app/flag_values.h"
#include "base/child_process.h"
#include "base/json.h"
#include "lab/lane.h"

namespace quern::lab {

/// A server that speaks OpenAI's Chat Completions.
struct Endpoint {
    std::string url;  ///< with or without /v1
    std::string key;
    std::string model = "quern";

    /// Any status but 2xx is an Error with the server's words.
    Json post(const std::string& path, const Json& body) const;
    /// One turn's counts, rates and seconds. It is an Error if any token was cached, or once it takes `most_seconds`.
    Json time_turn(const Lane& lane, const std::string& first_line, double most_seconds = 1e9) const;
    /// Of the likeliest first tokens of a fixed short prompt's answer.
    Json probabilities() const;
};

/// `quern serve` as a child, with no cache, so that a crash or a hang costs one trial.
class ChildServer {
public:
    explicit ChildServer(const FlagValues& flag_values);

    const Endpoint& endpoint() const { return endpoint_; }
    /// What its plan chose.
    Json describe() const;

private:
    Endpoint endpoint_;
    ChildProcess process_;
};

/// Runs a command of this program that prints JSON. Its failure is an Error with its words.
Json ask_child(std::vector<std::string> arguments);

}  // namespace quern::lab
