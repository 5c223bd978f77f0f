#include "engine/expert_division.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>

namespace quern {
namespace {

// What each divided layer costs beside its experts: waiting for the GPU, waking the CPU's threads, and copying each
// value of a row there and back.
constexpr double handover_seconds = 200e-6;
constexpr double handover_seconds_for_value = 0.5e-9;
constexpr double least_gain = 1.1;

/// But below 1, since miss_chances has no solution for a cache that lacks nothing.
double nearest_tenth(double share) {
    return std::min(std::round(10 * share) / 10, 0.99);
}

/// For each expert, how likely a cache is to lack it, if its rows in this batch show how popular it is. A cache of what
/// was used last lacks an expert of popularity p with the chance exp(-p t), where t is such that the cache is full
/// (Che's approximation).
std::vector<double> miss_chances(const std::vector<int32_t>& rows, double cached_share) {
    std::vector<double> chances(rows.size());
    const double missing = (1 - cached_share) * static_cast<double>(rows.size());
    // What filled the cache resembles this batch only in part.
    const double base_popularity =
        1 + std::accumulate(rows.begin(), rows.end(), 0.0) / static_cast<double>(rows.size());
    double time = 0;
    // Newton's method, from below.
    for (int32_t step = 0; step < 8; ++step) {
        double sum = 0;
        double slope = 0;
        for (size_t expert = 0; expert < rows.size(); ++expert) {
            const double popularity = rows[expert] + base_popularity;
            chances[expert] = std::exp(-popularity * time);
            sum += chances[expert];
            slope += popularity * chances[expert];
        }
        time += (sum - missing) / slope;
    }
    return chances;
}

}  // namespace

CpuAssist::Estimate CpuAssist::estimate(const op::Experts& experts, int32_t rows) const {
    const double needed = experts.count * (1 - std::pow(1 - 1.0 * experts.used / experts.count, rows));
    const double share = nearest_tenth(cached_share);
    // The power would be 1 if all experts were equally popular. But a cache cannot serve more than it holds.
    const double missed = std::max(needed * std::pow(1 - share, 1.5), needed - share * experts.count);
    const double gpu_alone = missed * costs.to_fetch;
    const double cpu_alone = needed * costs.to_read + costs.for_row * rows * experts.used;
    const double handover = handover_seconds + handover_seconds_for_value * rows * experts.input.width;
    return {gpu_alone, cpu_alone, gpu_alone * cpu_alone / (gpu_alone + cpu_alone) + handover};
}

bool CpuAssist::divides(const op::Experts& experts, const BatchShape& shape, bool instead_of_cpu) const {
    const bool gpu_can_fetch = experts.cache.slots > 0 || shape.rows > max_generated_rows;
    if (!experts.routed_are_in_host_memory() || shape.kind != RowKind::prompt || shape.rows > most_rows ||
        !gpu_can_fetch)
        return false;
    if (always) return true;
    const auto [gpu_alone, cpu_alone, divided] = estimate(experts, shape.rows);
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
    const std::vector<double> missed = miss_chances(rows, nearest_tenth(cached_share));
    double cpu_seconds = 0;
    double gpu_seconds = 0;
    for (const int32_t expert : needed) gpu_seconds += missed[expert] * costs.to_fetch;
    for (const int32_t expert : needed) {
        cpu_seconds += costs.to_read + costs.for_row * rows[expert];
        share.chosen[expert] = cpu_seconds >= gpu_seconds || expert == needed.back() ? 1 : 0;
        gpu_seconds -= missed[expert] * costs.to_fetch;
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
