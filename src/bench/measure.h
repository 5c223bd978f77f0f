#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace quern::bench {

/// One row of a benchmark: read `prompt` tokens and then generate `generated`, on top of `depth` already held.
struct Test {
    int32_t prompt = 0;
    int32_t generated = 0;
    int32_t depth = 0;
    /// Requests at once; speeds are their sum.
    int32_t streams = 1;
    /// Generated tokens of one sequence in each step, as in the verification of a draft.
    int32_t rows = 1;

    int64_t tokens() const { return (prompt + int64_t{generated} * rows) * streams; }
    /// The context that it needs.
    int64_t context() const;
    /// As llama-bench names it: "pp512", "tg128 @ d4096".
    std::string name() const;
};

struct Measurement {
    std::vector<double> seconds;  ///< of each repetition
    /// Over all of them.
    uint64_t steps = 0;
    uint64_t drafted_tokens = 0;
    uint64_t accepted_drafts = 0;
    /// Of one more repetition, if it was asked for. Timing each kernel slows that one down.
    std::vector<KernelTrace> kernels;
    double traced_seconds = 0;
};

struct Method {
    int32_t repetitions = 5;
    bool warm_up = true;
    bool trace = false;
};

/// Sends random tokens through the engine as requests, and times them from submission to their Finish.
Measurement measure(Engine& engine, const Test& test, const Method& method);

}  // namespace quern::bench
