#pragma once

#include <cstdint>

namespace quern {

/// A change to one token's logit x. If `count` is positive: x = (x > 0 ? x / repeat_penalty : x * repeat_penalty)
/// - count * frequency_penalty - presence_penalty. `bias` is added before that, and may be minus infinity.
struct LogitAdjustment {
    int32_t token = 0;
    int32_t count = 0;
    float bias = 0;
};

/// How to sample the token of one output row. In order:
///  1. tokens outside the mask are removed, and the adjustments applied;
///  2. top-k keeps tokens whose logit is at least the k-th largest;
///  3. top-p keeps a token while those with a larger logit hold less than `top_p` of the probability left by step 2;
///  4. min-p keeps tokens whose logit is at least the largest plus log(min_p);
///  5. the winner has the largest logit / temperature - log(-log(uniform_noise(seed, position, token))).
/// The best token always stays. At temperature 0 it wins, and the lowest id wins a tie.
struct SampleRequest {
    uint64_t seed = 0;
    int32_t position = 0;
    float temperature = 0;
    int32_t top_k = 0;  ///< 0 keeps all
    float top_p = 1;
    float min_p = 0;
    float repeat_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    /// A range of the operation's adjustments, with distinct tokens in ascending order.
    int32_t first_adjustment = 0;
    int32_t adjustments = 0;
    /// Index of the row's mask, or -1 for none.
    int32_t mask = -1;
};

/// The result when a logit is NaN or plus infinity, or when no token is left.
inline constexpr int32_t no_token = -1;

/// A number strictly between 0 and 1 that depends on its arguments alone, so that every back end samples the same
/// token.
constexpr float uniform_noise(uint64_t seed, int32_t position, int32_t token) {
    const auto mix = [](uint64_t bits) {
        bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
        bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
        return bits ^ (bits >> 31);
    };
    const uint64_t counter = (uint64_t{static_cast<uint32_t>(position)} << 32) | static_cast<uint32_t>(token);
    const uint64_t bits = mix(mix(seed + 0x9e3779b97f4a7c15ULL) + counter * 0x9e3779b97f4a7c15ULL);
    return (static_cast<float>(static_cast<uint32_t>(bits >> 41)) + 0.5F) * 0x1p-23F;
}

}  // namespace quern
