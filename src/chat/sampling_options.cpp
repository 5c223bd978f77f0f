#include "chat/sampling_options.h"

#include <random>

#include "formats/model_file.h"
#include "models/registry.h"

namespace quern {

SamplingOptions SamplingOptions::over(SamplingOptions fallback) const {
    const auto take = [&](auto member) {
        if (this->*member) fallback.*member = this->*member;
    };
    using Options = SamplingOptions;
    for (const auto member : {&Options::temperature, &Options::top_p, &Options::min_p, &Options::repeat_penalty,
                              &Options::presence_penalty, &Options::frequency_penalty})
        take(member);
    for (const auto member : {&Options::top_k, &Options::penalty_window, &Options::max_tokens}) take(member);
    take(&Options::seed);
    take(&Options::ignore_eos);
    take(&Options::samplers);
    if (!logit_bias.empty()) fallback.logit_bias = logit_bias;
    if (!stop.empty()) fallback.stop = stop;
    return fallback;
}

Sampling SamplingOptions::decided() const {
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

SamplingOptions recommended_sampling(const ModelFile& file, bool thinking) {
    const Metadata& metadata = file.metadata();
    const auto number = [&](const char* name) -> std::optional<float> {
        return metadata.find_number(std::string("general.sampling.") + name);
    };
    SamplingOptions stated{.temperature = number("temp"),
                           .top_k = metadata.find_integer("general.sampling.top_k"),
                           .top_p = number("top_p"),
                           .min_p = number("min_p"),
                           .repeat_penalty = number("penalty_repeat")};
    const std::optional<CardSampling>& card = architecture_of(file).sampling;
    if (!card) return stated;
    const CardSampling::Mode& mode = thinking ? card->thinking : card->not_thinking;
    const SamplingOptions recommended{.temperature = mode.temperature,
                                      .top_k = mode.top_k,
                                      .top_p = mode.top_p,
                                      .min_p = 0,
                                      .presence_penalty = mode.presence_penalty};
    // Model cards give values for each mode; a file states only those for thinking.
    return thinking ? stated.over(recommended) : recommended;
}

}  // namespace quern
