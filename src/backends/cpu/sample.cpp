#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backends/cpu/operations.h"
#include "device/sampling.h"

namespace quern::cpu {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
/// The sampling noise spans less than this, so a token that lies further behind cannot win.
constexpr float noise_span = 20;

/// Returns false if a logit is not usable.
bool adjust(const Context& context, const op::Sample& sample, const SampleRequest& request, std::span<float> logits) {
    int32_t unusable = 0;
    for (const float logit : logits) unusable |= logit < infinity ? 0 : 1;
    if (unusable != 0) return false;
    for (int32_t i = 0; i < request.adjustments; ++i) {
        const LogitAdjustment& change =
            context.device.at<LogitAdjustment>(sample.adjustments)[request.first_adjustment + i];
        float& logit = logits[change.token] += change.bias;
        if (change.count <= 0) continue;
        logit = (logit > 0 ? logit / request.repeat_penalty : logit * request.repeat_penalty) -
                static_cast<float>(change.count) * request.frequency_penalty - request.presence_penalty;
    }
    if (request.mask < 0) return true;
    const uint32_t* mask = context.device.at<uint32_t>(sample.masks) + request.mask * ceil_div(logits.size(), 32);
    for (size_t token = 0; token < logits.size(); ++token) {
        if ((mask[token / 32] >> token % 32 & 1U) == 0) logits[token] = -infinity;
    }
    return true;
}

float kth_largest(std::span<const float> logits, int32_t k) {
    std::vector<float> best(k);
    std::partial_sort_copy(logits.begin(), logits.end(), best.begin(), best.end(), std::greater());
    return best.back();
}

/// The smallest logit that top-p keeps of those from `floor` up. Only as many are sorted as it takes.
float top_p_floor(std::span<const float> logits, float floor, float largest, float top_p) {
    std::vector<float> kept;
    std::copy_if(logits.begin(), logits.end(), std::back_inserter(kept), [&](float logit) { return logit >= floor; });
    double left = 0;
    for (const float logit : kept) left += top_p * std::exp(logit - largest);
    std::make_heap(kept.begin(), kept.end());
    for (; kept.size() > 1 && (left -= std::exp(kept.front() - largest)) > 0; kept.pop_back())
        std::pop_heap(kept.begin(), kept.end());
    return kept.front();
}

int32_t sample_token(const SampleRequest& request, std::span<const float> logits) {
    int32_t winner = static_cast<int32_t>(std::max_element(logits.begin(), logits.end()) - logits.begin());
    const float largest = logits[winner];
    if (largest == -infinity) return no_token;
    if (request.temperature == 0) return winner;

    float floor =
        request.top_k > 0 && request.top_k < std::ssize(logits) ? kth_largest(logits, request.top_k) : -infinity;
    if (request.top_p < 1) floor = top_p_floor(logits, floor, largest, request.top_p);
    floor = std::max({floor, largest + std::log(request.min_p), largest - noise_span * request.temperature});
    float best = -infinity;
    for (int32_t token = 0; token < std::ssize(logits); ++token) {
        if (logits[token] < floor) continue;
        const float noise = -std::log(-std::log(uniform_noise(request.seed, request.position, token)));
        const float score = (logits[token] - largest) / request.temperature + noise;
        if (score > best) winner = token;
        best = std::max(best, score);
    }
    return winner;
}

}  // namespace

Work compute(const Context& context, const op::Sample& sample) {
    context.pool.run(static_cast<int32_t>(context.output_rows.size()), [&](int32_t output, int32_t /*thread*/) {
        const SampleRequest& request = context.device.at<SampleRequest>(sample.requests)[output];
        const std::span logits(reinterpret_cast<float*>(context.workspace) + int64_t{output} * sample.vocabulary,
                               sample.vocabulary);
        std::copy_n(context.row({sample.logits, sample.vocabulary}, output), logits.size(), logits.begin());
        context.device.at<int32_t>(sample.tokens)[output] =
            adjust(context, sample, request, logits) ? sample_token(request, logits) : no_token;
    });
    return {"sample"};
}

}  // namespace quern::cpu
