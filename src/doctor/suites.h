#pragma once

#include "doctor/rig.h"

namespace quern::doctor {

/// What a device must pass before its first model. It takes seconds.
std::vector<Check> short_checks(KernelFamily family);
/// At the 27B's shapes and at depth.
std::vector<Check> long_checks(KernelFamily family);

/// Part of a layer, for timing.
struct Workload {
    std::string name;
    KernelFamily family;
    double bytes = 0;
    double flops = 0;
    std::function<void(Rig&)> prepare;

    double seconds_on(Device& device) const;
    void compile_on(Device& device) const;
};

/// At the 27B's shapes on a card, and smaller elsewhere. Each family's first is what its tile shapes are chosen by.
std::vector<Workload> workloads(const DeviceInfo& device);

/// In bytes a second, read and written by a copy.
double measure_bandwidth(Device& device);
/// In operations a second, by the fastest kernel of one large square product.
double measure_matrix_rate(Device& device);

}  // namespace quern::doctor
