#include "device/trace.h"

namespace quern {

void Trace::start() {
    running_ = true;
    totals_.clear();
}

void Trace::add(std::string_view name, double seconds, double bytes, double flops) {
    if (!running_) return;
    KernelTrace& totals = totals_[name];
    totals.launches += 1;
    totals.seconds += seconds;
    totals.bytes += bytes;
    totals.flops += flops;
}

std::vector<KernelTrace> Trace::finish() {
    running_ = false;
    std::vector<KernelTrace> kernels;
    for (const auto& [name, totals] : totals_) name.copy(kernels.emplace_back(totals).name, name.size());
    return kernels;
}

}  // namespace quern
