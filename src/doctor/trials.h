#pragma once

#include <string>
#include <vector>

#include "device/device.h"
#include "doctor/patience.h"

/// Tries a device's kernels in a child process, since a driver may crash or hang on them.
namespace quern::doctor {

struct Trial {
    enum class Kind : int32_t {
        check,           ///< the short checks of one family
        check_and_time,  ///< and then its first workload
        long_check,
        measure,  ///< the ceilings and every workload
        probes,   ///< the family's checks of each of `probes`
        time,     ///< the family's workloads
        int8_check,
        time_first,  ///< the family's first workload
        compile,     ///< the family's workloads, so that the driver's cache has their kernels
    };

    Kind kind = Kind::check;
    KernelFamily family{};
    DeviceOptions options;
    /// As JSON; see doctor/probes.h.
    std::vector<std::string> probes;
};

struct Measurement {
    std::string name;
    double seconds = 0;
    double bytes = 0;
    double flops = 0;
};

struct Outcome {
    /// Empty if all went well.
    std::string failure;
    /// The failure is an error that the driver reported, such as a lack of memory, and no proof of a faulty kernel.
    bool may_pass_later = false;
    /// How many passed; of probes, how many whole ones.
    int32_t checks = 0;
    /// For `measure`, the first two are a second's worth of bandwidth and of matrix rate.
    std::vector<Measurement> measurements;
};

std::vector<Outcome> run_trials(const std::string& device, const std::vector<Trial>& trials, const Patience& patience);

/// The same for trials that are all of short checks or all of probes, whose time goes into the driver's compiler.
/// Several processes share that work, and then one alone does any timing. They also compile what `timed_later` needs.
std::vector<Outcome> run_trials_together(const DeviceInfo& device, const std::vector<Trial>& trials,
                                         const Patience& patience, const std::vector<Trial>& timed_later = {});

/// The child's side. It gets what run_trials passes to `quern doctor --trials`.
void serve_trials(std::string_view request);

}  // namespace quern::doctor
