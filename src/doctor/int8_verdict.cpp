#include "doctor/int8_verdict.h"

#include <cmath>

#include "base/fail.h"
#include "doctor/scenarios.h"
#include "doctor/trials.h"
#include "doctor/verdict_file.h"

namespace quern::doctor {

double after_rounding_to_bytes() {
    // After the rotation a row's values are about normal, and its largest, which becomes 127, lies within 5 standard
    // deviations. A rounding errs by 1 / sqrt(12) of a step.
    return 5 / (127 * std::sqrt(12.0));
}

double after_int8_products(int count) {
    // Both operands are rounded, beside the four roundings of any product.
    return std::hypot(after_rounding_to_bytes() * std::sqrt(2.0 * count), after_roundings(4 * count));
}

std::vector<Check> int8_checks() {
    using enum TensorType;
    Check check = feed_forward_check({RowKind::prompt, 523, 53}, 96, 288, {q4_0, q4_0, q5_1});
    check.name += ", in int8";
    // SiLU makes the gate count as three products.
    check.tolerance = after_int8_products(4);
    return {check};
}

void require_right_int8_kernels(const DeviceInfo& device, const DeviceOptions& options, const Patience& patience) {
    const auto [level, tile_shape] = options[KernelFamily::gemm];
    const std::string key =
        fmt::format("int8 with {} {}, {}", name_of(level), tile_shape, name_of(options[KernelFamily::gemv].level));
    VerdictFile file(device);
    if (!file.contents.contains(key) || !file.contents[key].is_string()) {
        const Outcome outcome =
            run_trials(device.name, {{Trial::Kind::int8_check, KernelFamily::gemm, options}}, patience).front();
        file.contents[key] = outcome.failure;
        if (!outcome.may_pass_later) file.save();
    }
    const auto& failure = file.contents[key].get_ref<const std::string&>();
    if (!failure.empty())
        fail("{} cannot multiply in int8: {}. 'quern doctor' has it tried again", device.name, failure);
}

}  // namespace quern::doctor
