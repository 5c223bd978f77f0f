#include "chat/sampling_choices.h"

#include <random>

#include "formats/model_file.h"
#include "models/registry.h"

namespace quern {

SamplingChoices SamplingChoices::over(SamplingChoices fallback) const {
    const auto take = [&](auto member) {
        if (this->*member) fallback.*member = this->*member;
    };
    using Own = SamplingChoices;
    for (const auto member : {&Own::temperature, &Own::top_p, &Own::min_p, &Own::repeat_penalty, &Own::presence_penalty,
                              &Own::frequency_penalty})
        take(member);
    for (const auto member : {&Own::top_k, &Own::penalty_window, &Own::max_tokens}) take(member);
    take(&Own::seed);
    take(&Own::ignore_eos);
    take(&Own::samplers);
    if (!logit_bias.empty()) fallback.logit_bias = logit_bias;
    if (!stop.empty()) fallback.stop = stop;
    return fallback;
}

Sampling SamplingChoices::decided() const {
    std::random_device source;
    const Samplers used = samplers.value_or(Samplers{});
    // Where nobody says otherwise, llama-server's defaults.
    return {.temperature = used.temperature ? temperature.value_or(0.8F) : 1,
            .top_k = used.top_k ? top_k.value_or(40) : 0,
            .top_p = used.top_p ? top_p.value_or(0.95F) : 1,
            .min_p = used.min_p ? min_p.value_or(0.05F) : 0,
            .repeat_penalty = used.penalties ? repeat_penalty.value_or(1) : 1,
            .frequency_penalty = used.penalties ? frequency_penalty.value_or(0) : 0,
            .presence_penalty = used.penalties ? presence_penalty.value_or(0) : 0,
            .penalty_window = penalty_window.value_or(64),
            .seed = seed ? *seed : source(),
            .biases = logit_bias};
}

SamplingChoices recommended_sampling(const ModelFile& file, bool thinking) {
    const Metadata& metadata = file.metadata();
    const auto number = [&](const char* name) -> std::optional<float> {
        return metadata.find_number(std::string("general.sampling.") + name);
    };
    SamplingChoices stated{.temperature = number("temp"),
                           .top_k = metadata.find_integer("general.sampling.top_k"),
                           .top_p = number("top_p"),
                           .min_p = number("min_p"),
                           .repeat_penalty = number("penalty_repeat")};
    const std::optional<CardSampling>& card = architecture_of(file).sampling;
    if (!card) return stated;
    const CardSampling::Mode& mode = thinking ? card->thinking : card->not_thinking;
    const SamplingChoices recommended{.temperature = mode.temperature,
                                      .top_k = mode.top_k,
                                      .top_p = mode.top_p,
                                      .min_p = 0,
                                      .presence_penalty = mode.presence_penalty};
    // Model cards give values for each mode; a file states only those for thinking.
    return thinking ? stated.over(recommended) : recommended;
}

}  // namespace quern
