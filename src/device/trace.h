#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "device/device.h"

namespace quern {

/// Each kernel's totals between Device::start_trace and finish_trace.
class Trace {
public:
    bool running() const { return running_; }
    void start();
    /// Does nothing unless it is running. `name` must outlive the trace.
    void add(std::string_view name, double seconds, double bytes = 0, double flops = 0);
    std::vector<KernelTrace> finish();

private:
    bool running_ = false;
    std::map<std::string_view, KernelTrace> totals_;
};

}  // namespace quern
