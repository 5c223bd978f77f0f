#pragma once

#include "engine/planning/plan.h"

namespace quern {

/// The largest value up to `most` that passes, or `least - 1`.
int32_t largest_that(int32_t least, int32_t most, const auto& passes) {
    int32_t good = least - 1;
    while (good < most) {
        const int32_t middle = good + (most - good + 1) / 2;
        if (passes(middle)) {
            good = middle;
        } else {
            most = middle - 1;
        }
    }
    return good;
}

struct Attempt : Plan {
    /// What fits, up to the context that is wanted. It is 0 if nothing does.
    int32_t reach = 0;
    /// The host's, beside weights and caches.
    uint64_t program_bytes = 0;
    bool takes_snapshots = false;
    /// Of one snapshot, on each device.
    std::vector<uint64_t> snapshot_bytes;
    /// What an op::KvCopy takes, or would take, on each device.
    std::vector<uint64_t> kv_copy_bytes;
    bool shrunk = false;
    bool levelled = false;
};

/// Finds the capacity that an arrangement leaves room for, and balances the devices.
class Fitter {
public:
    Fitter(const ModelFile& file, const EngineSettings& settings, const DeviceSet& device_set,
           std::span<Device* const> devices, const std::vector<double>& speeds);

    /// Its cuts are chosen here. Each prompt batch carries all the host's weights over the bus, so with those a batch
    /// stays large unless this is the `last_resort`.
    Attempt attempt(Arrangement arrangement, TensorType kv_type, bool last_resort = false) const;
    /// They take half of what is left over.
    void add_caches(Attempt& attempt) const;
    /// Unless a flag has decided, if it takes at most half of what is left over on each device.
    void add_kv_copy(Attempt& attempt) const;
    /// Whether every device runs a GPU's kernels.
    bool on_gpus() const;

    /// Whether its weights in the host's memory are more than all of that.
    bool outgrows_host(const Attempt& attempt) const;

    uint64_t free_host_bytes() const { return host_.free_bytes; }

    /// As asked for, within the context.
    ImageGrid image_grid(const Attempt& attempt) const;

    static bool has_dedicated_memory(const DeviceInfo& device) {
        return device.kind == DeviceKind::gpu && !device.integrated;
    }
    static bool is_reference(const DevicePlan& budget) { return std::string_view(budget.device.name) == "Reference"; }
    /// Absent where the system does not tell.
    static std::optional<bool> has_display(const DeviceInfo& device);
    /// A desktop and its programs take more as they go.
    static uint64_t default_margin(const DeviceInfo& device);

    const Model outline;
    /// Without uses.
    std::vector<DevicePlan> budgets;
    int32_t wanted_context = 0;
    int32_t comfortable = 0;

private:
    Attempt attempt_as_cut(const Arrangement& arrangement, TensorType kv_type, int32_t least_rows) const;
    Capacity first_capacity(const Attempt& attempt, TensorType kv_type) const;
    bool can_copy_kv() const;
    bool shrink(Capacity& capacity, int32_t least_rows) const;
    std::vector<double> cuts_of(std::vector<double> shares) const;
    void add_host_uses(const Attempt& attempt, DevicePlan& host) const;

    const ModelFile& file_;
    const EngineSettings& settings_;
    const DeviceSet& device_set_;
    std::span<Device* const> devices_;
    std::vector<double> shares_;
    DeviceInfo host_;
    /// The device that takes the host's memory, if any.
    std::optional<size_t> host_index_;
};

}  // namespace quern
