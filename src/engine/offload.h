#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/scratch_mapping.h"
#include "device/host_device.h"
#include "engine/expert_division.h"
#include "engine/planning/step_memory.h"
#include "models/forward.h"

namespace quern {

/// Runs passes in which some matrices stay on the host. A large batch streams them through the GPU. For a small one
/// that would take longer than multiplying on the CPU, so its pass is cut into segments with the CPU's work between.
/// A short prompt may also divide its experts between the two, which then work at the same time.
class Offload {
public:
    /// Of the place on the GPU through which rows come and go.
    static uint64_t exchange_bytes(const Networks& networks, const Capacity& capacity);
    /// What the CPU's work takes beside the weights, if it has any.
    static uint64_t host_bytes(const Networks& networks, const Capacity& capacity);
    /// Where mapped weights lie. The folder for temporary files would often be in RAM.
    static std::string mapping_folder();
    static void require_room_to_map(uint64_t bytes);

    /// The GPU's segment, and then the CPU's, unless it is the last.
    struct Stage {
        Segment on_gpu{};
        Segment on_cpu{};
        int32_t sent_width = 0;
        int32_t returned_width = 0;
        Address choices;
        int32_t choice_count = 0;
        /// If not 0, the choices among so many experts are divided, and the GPU runs `beside_cpu` for its own.
        int32_t divided_experts = 0;
        Segment beside_cpu{};
    };
    using Program = std::vector<Stage>;

    Offload(Device& gpu, const DeviceOptions& options, const std::optional<CpuAssist>& assist);

    /// A buffer of the GPU's that both can read.
    Buffer allocate(uint64_t bytes);
    /// A buffer of `cpu()`'s, in a file.
    Buffer allocate_mapped(uint64_t bytes);
    Device& cpu() { return *cpu_; }
    /// Once, after the buffers. `whole` has every operation that may come.
    void prepare(const Networks& networks, const Capacity& capacity, const Pass& whole, Address exchange);

    Program record(const SegmentSpec& spec);
    void run(const Program& program, int32_t rows);

private:
    class Splitter;

    uint64_t cpu_workspace_bytes(const Pass& whole, int32_t rows) const;
    uint64_t divided_workspace_bytes(const Pass& whole) const;
    void start_gpu_experts(const Stage& stage, int32_t rows);

    Device& gpu_;
    std::optional<CpuAssist> assist_;
    std::list<ScratchMapping> mappings_;
    std::unique_ptr<HostDevice> cpu_;
    std::map<Buffer, Buffer> on_cpu_;
    /// Of a batch whose matrices on the host the CPU multiplies.
    int32_t most_rows_ = 0;
    // On the GPU.
    Address exchange_;
    Address gpu_sums_;
    Address gpu_chosen_;
    // On the CPU.
    BatchTables tables_;
    Address input_;
    Address output_;
    Address choices_;
    Address workspace_;
};

}  // namespace quern
