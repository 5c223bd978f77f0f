// The launches of experts.comp.

#include "backends/vulkan/queue.h"

namespace quern::gpu {
namespace {

enum class Job : int32_t { route, sort, spread, mix };

Launch launch_job(const char* name, Job job, const SortedPairs& pairs, const InputRows& input, const OutputRows& output,
                  float* residual = nullptr, const Norm& norm = {}) {
    const Choices& choices = pairs.choices;
    return launch(name,
                  {Shader::experts,
                   256,
                   {static_cast<int32_t>(job), pairs.experts, choices.used, choices.first, choices.end, output.narrow}},
                  Arguments(pairs.batch.counts, choices.table, pairs.places, pairs.pieces, pairs.counts, input.values,
                            input.runs, output.values, residual, norm.weight, norm.epsilon, output.width, output.stride,
                            pairs.most_routed(), pairs.piece_count()),
                  {job == Job::sort ? pairs.experts : pairs.batch.shape.rows});
}

}  // namespace

Launch route(const Batch& batch, const OutputRows& logits, int32_t used, op::Choice* choices) {
    return launch_job("route", Job::route, {batch, {choices, used}, logits.width - 1}, {}, logits);
}

Launch sort_pairs(const SortedPairs& pairs) {
    return launch_job("sort_pairs", Job::sort, pairs, {}, {});
}

Launch spread_rows(const SortedPairs& pairs, const InputRows& input, uint16_t* spread) {
    return launch_job("spread_rows", Job::spread, pairs, input, {reinterpret_cast<std::byte*>(spread), input.width});
}

Launch mix_experts(const SortedPairs& pairs, const OutputRows& outputs, float* residual, const Norm& norm,
                   const InputRows& normed) {
    return launch_job("mix_experts", Job::mix, pairs, normed, outputs, residual, norm);
}

}  // namespace quern::gpu
