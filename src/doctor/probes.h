#pragma once

#include <span>
#include <vector>

#include "base/json.h"
#include "doctor/rig.h"

/// A probe stands for operations of a model that run the same kernels. It is a JSON object with all that chooses among
/// kernels and no address, such as {"operation": "Head", "types": ["q6_K"], "columns": 5120, "rows": 256}. So it can go
/// to the process that tries it, and be the key of its verdict.
namespace quern::doctor {

/// No back end changes kernels above this many rows.
inline constexpr int32_t most_checked_rows = 2048;

/// A few probes that cover every kind of operation among these, with each weight type, KV type and head size that it
/// has there. No batch will have more than `prompt_rows`.
std::vector<Json> probes_of(std::span<const Operation> operations, int32_t prompt_rows);

/// The probe's operation on random data, at those row counts that are this family's work. There may be none.
std::vector<Check> checks_of(const Json& probe, KernelFamily family, const DeviceInfo& device);

/// A width for which the reference is quick, and which ends as raggedly in a block of 256.
constexpr int32_t shrunk(int32_t width) {
    return width < 256 ? width : 256 + width % 256;
}

}  // namespace quern::doctor
