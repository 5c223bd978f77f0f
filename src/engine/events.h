#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

/// What the engine reports about a request: any number of Progress, then of GeneratedToken, then exactly one Finish.
namespace quern {

/// Sent when the request gets its slot, and after each batch of its prompt.
struct Progress {
    int32_t total = 0;
    int32_t cached = 0;
    int32_t processed = 0;  ///< the cached tokens included
    double seconds = 0;
};

struct TokenProbability {
    int32_t token = 0;
    float log_probability = 0;
};

struct GeneratedToken {
    int32_t token = 0;
    /// It is one of the request's end tokens, so it is the last and has no text.
    bool is_end = false;
    /// The model's own probabilities, before any sampling setting, if they were asked for. Best first.
    float log_probability = 0;
    std::vector<TokenProbability> top;
};

/// Why a prompt was read again from an earlier point than the last request of its conversation had reached.
struct CacheMiss {
    enum class Reason : uint8_t {
        disabled,     ///< by the request or the settings
        cold,         ///< nothing cached starts like this prompt
        changed,      ///< the prompt differs from the closest cached one at `position`
        no_snapshot,  ///< the tokens were seen before, but no recurrent state was kept at or after `position`
        evicted,      ///< the tokens were cached once, and dropped for room
    };

    Reason reason = Reason::cold;
    int32_t position = 0;
    int32_t message = -1;  ///< the message at `position`, or -1 if the request gave no origin for it
};

/// The enumerator's name.
std::string_view name_of(CacheMiss::Reason reason);

struct Timings {
    int32_t cached_tokens = 0;
    int32_t prompt_tokens = 0;  ///< those read, without the cached
    int32_t generated_tokens = 0;
    int32_t drafted_tokens = 0;
    int32_t accepted_drafts = 0;
    double queue_seconds = 0;
    double prompt_seconds = 0;      ///< up to the first token
    double generation_seconds = 0;  ///< from the first token to the last
    std::optional<CacheMiss> cache_miss;
};

struct Finish {
    enum class Reason : uint8_t {
        end_token,
        max_tokens,  ///< also that of a request that asked for no token
        context_full,
        cancelled,
        failed,
    };

    Reason reason = Reason::end_token;
    std::string error;  ///< if it failed
    Timings timings;
    std::vector<float> embedding;
};

using Event = std::variant<Progress, GeneratedToken, Finish>;

}  // namespace quern
