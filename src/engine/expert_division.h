#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "device/batch.h"
#include "device/operations.h"

/// A short prompt needs most of a layer's experts, but has only a few rows for each. The CPU multiplies such an expert
/// in about the time that it takes to cross the bus, so the CPU and the GPU each take some.
///
/// The two round differently. So the division follows from the batch and from costs that were measured once, and never
/// from what a cache holds or from how long anything has just taken.
namespace quern {

/// Seconds for one expert.
struct ExpertCosts {
    double to_fetch = 0;
    // The CPU takes the first, and the second for each row.
    double to_read = 0;
    double for_row = 0;
};

/// Past this, the CPU could take too small a part to pay for passing the rows to it and back.
inline constexpr int32_t most_assisted_rows = 1024;

/// As op::Experts takes them.
struct GpuShare {
    /// Each that the CPU took has the weight 0, and names an expert that the GPU needs anyway.
    std::vector<op::Choice> choices;
    std::vector<int32_t> chosen;
};

struct CpuAssist {
    ExpertCosts costs;
    /// Of all the experts, by a cache on the GPU. Only its nearest tenth counts, since it varies with the free memory.
    double cached_share = 0;
    int32_t most_rows = most_assisted_rows;
    /// Whether it divides even where that should be slower.
    bool always = false;

    /// The likely seconds for one layer's experts.
    struct Estimate {
        double gpu_alone = 0;
        double cpu_alone = 0;
        double divided = 0;
    };
    Estimate estimate(const op::Experts& experts, int32_t rows) const;

    /// `instead_of_cpu` says that the CPU would otherwise take all the experts, and not the GPU.
    bool divides(const op::Experts& experts, const BatchShape& shape, bool instead_of_cpu) const;

    /// Gives the CPU the experts with the fewest rows, until both should finish together. The GPU keeps at least one,
    /// and the shared expert. In `choices`, which stay the CPU's, the GPU's get the weight 0.
    GpuShare divide(std::span<op::Choice> choices, int32_t used, int32_t count) const;
};

/// The operation, if it is a layer's experts and the routed ones are in the host's memory.
std::optional<op::Experts> host_experts_of(const Operation& operation);

}  // namespace quern
