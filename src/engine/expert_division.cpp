#include "engine/expert_division.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

namespace quern {
namespace {

// What each divided layer costs beside its experts: waiting for the GPU, waking the CPU's threads, and copying each
// value of a row there and back.
constexpr double handover_seconds = 200e-6;
constexpr double handover_seconds_for_value = 0.5e-9;
constexpr double least_gain = 1.1;

/// For an expert that the GPU keeps. Those have the most rows, so a cache has more of them than its share.
double likely_fetch_seconds(const CpuAssist& assist) {
    return assist.costs.to_fetch * std::pow(1 - assist.cached_share, 2);
}

}  // namespace

bool CpuAssist::divides(const op::Experts& experts, const BatchShape& shape, bool instead_of_cpu) const {
    const bool gpu_can_fetch = experts.cache.slots > 0 || shape.rows > max_generated_rows;
    if (!experts.routed_are_in_host_memory() || shape.kind != RowKind::prompt || shape.rows > most_rows ||
        !gpu_can_fetch)
        return false;
    if (always) return true;
    const double needed = experts.count * (1 - std::pow(1 - 1.0 * experts.used / experts.count, shape.rows));
    const double gpu_alone = needed * likely_fetch_seconds(*this);
    const double cpu_alone = needed * costs.to_read + costs.for_row * shape.rows * experts.used;
    const double divided = gpu_alone * cpu_alone / (gpu_alone + cpu_alone) + handover_seconds +
                           handover_seconds_for_value * shape.rows * experts.input.width;
    return least_gain * divided < (instead_of_cpu ? cpu_alone : gpu_alone);
}

GpuShare CpuAssist::divide(std::span<op::Choice> choices, int32_t used, int32_t count) const {
    const auto is_routed = [&](size_t index) { return index % (used + 1) != static_cast<size_t>(used); };
    std::vector<int32_t> rows(count);
    for (size_t i = 0; i < choices.size(); ++i) rows.at(choices[i].expert) += is_routed(i) ? 1 : 0;
    std::vector<int32_t> needed;
    for (int32_t expert = 0; expert < count; ++expert) {
        if (rows[expert] > 0) needed.push_back(expert);
    }
    std::ranges::stable_sort(needed, {}, [&](int32_t expert) { return rows[expert]; });

    GpuShare share{{choices.begin(), choices.end()}, std::vector<int32_t>(count)};
    double cpu_seconds = 0;
    for (size_t i = 0; i < needed.size(); ++i) {
        cpu_seconds += costs.to_read + costs.for_row * rows[needed[i]];
        const double gpu_seconds = likely_fetch_seconds(*this) * static_cast<double>(needed.size() - i);
        share.chosen[needed[i]] = cpu_seconds >= gpu_seconds || i + 1 == needed.size() ? 1 : 0;
    }
    for (size_t i = 0; i < choices.size(); ++i) {
        if (!is_routed(i)) continue;
        if (share.chosen[choices[i].expert] != 0) {
            choices[i].weight = 0;
        } else {
            share.choices[i] = {needed.back(), 0};
        }
    }
    return share;
}

std::optional<op::Experts> host_experts_of(const Operation& operation) {
    std::optional<op::Experts> found;
    operation.visit([&]<class Kind>([[maybe_unused]] const Kind& op) {
        if constexpr (std::is_same_v<Kind, op::Experts>) {
            if (op.routed_are_in_host_memory()) found = op;
        }
    });
    return found;
}

}  // namespace quern
