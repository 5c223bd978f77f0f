#pragma once

#include <algorithm>
#include <vector>

#include "engine/settings.h"
#include "formats/model_file.h"

namespace quern::bench {

/// In tokens a second.
struct PlacementSpeeds {
    double decode = 0;
    /// Of 128 tokens, as in a turn of a chat.
    double short_prompt = 0;
    /// Of one batch, up to 2,048 tokens.
    double long_prompt = 0;
    /// After each of the timed steps.
    std::vector<std::vector<float>> logits;

    /// For the length at which it does worse.
    double prompt_speed_against(const PlacementSpeeds& other) const {
        return std::min(short_prompt / other.short_prompt, long_prompt / other.long_prompt);
    }
    /// Of an agent's turn in which it reads a file and a short result, and writes a reply.
    double turn_seconds() const { return 2048 / long_prompt + 128 / short_prompt + 256 / decode; }
};

/// Whether a cache of experts is worth taking in place of whole layers on the host.
inline bool cache_pays(const PlacementSpeeds& cached, const PlacementSpeeds& in_layers) {
    // The cache takes more of the host's memory, which a smaller gain is not worth.
    constexpr double least_decode_speed = 1.1;
    // A smaller loss may be noise.
    constexpr double least_prompt_speed = 0.9;
    // Slower prompts are worth it where a whole turn is this much faster.
    constexpr double least_turn_speed = 1.25;
    return cached.decode >= least_decode_speed * in_layers.decode &&
           (cached.prompt_speed_against(in_layers) >= least_prompt_speed ||
            in_layers.turn_seconds() >= least_turn_speed * cached.turn_seconds());
}

/// Loads the model as these settings place it, and times it on prose and code, since routing depends on the text.
/// No prompt has more than `most_rows`, so that plans with different batches can read the same steps.
PlacementSpeeds time_placement(const ModelFile& file, const EngineSettings& settings, int32_t most_rows);

/// The mean KL(usual || other) over their steps, in nats.
double divergence_between(const PlacementSpeeds& other, const PlacementSpeeds& usual);

}  // namespace quern::bench
