#include "engine/planning/planned_operations.h"

#include "base/fail.h"

namespace quern {
namespace {

/// The plan asks a device for the workspace of every pass that may run. This one notes what it is asked about, so that
/// no second list of passes can fall behind the plan's.
class OperationCollector final : public Device {
public:
    OperationCollector(const Device& measured, std::vector<Operation>& operations)
        : measured_(measured), operations_(operations) {}

    DeviceInfo info() const override { return measured_.info(); }
    uint64_t matrix_bytes(const Matrix& matrix) const override { return measured_.matrix_bytes(matrix); }
    uint64_t activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const override {
        return measured_.activation_bytes(shape, role, width);
    }
    uint64_t workspace_bytes(const SegmentSpec& spec) const override {
        operations_.insert(operations_.end(), spec.operations, spec.operations + spec.operation_count);
        return 0;
    }

    Buffer allocate(uint64_t /*bytes*/) override { refuse(); }
    SharedBuffer allocate_shared(uint64_t /*bytes*/) override { refuse(); }
    void release(Buffer /*buffer*/) override { refuse(); }
    void load_matrix(const Matrix& /*matrix*/, std::span<const std::byte> /*stored*/) override { refuse(); }
    void write(Address /*destination*/, std::span<const std::byte> /*source*/) override { refuse(); }
    void read(Address /*source*/, std::span<std::byte> /*destination*/) override { refuse(); }
    void copy(Address /*destination*/, Address /*source*/, uint64_t /*bytes*/) override { refuse(); }
    Segment record(const SegmentSpec& /*spec*/) override { refuse(); }
    void run(Segment /*segment*/) override { refuse(); }
    void discard(Segment /*segment*/) override { refuse(); }
    Fence fence() override { refuse(); }
    void wait(Fence /*fence*/) override { refuse(); }
    void start_trace() override { refuse(); }
    std::vector<KernelTrace> finish_trace() override { refuse(); }

private:
    [[noreturn]] static void refuse() { fail("a plan only measures"); }

    const Device& measured_;
    std::vector<Operation>& operations_;
};

}  // namespace

std::vector<Operation> planned_operations(const ModelFile& file, const EngineSettings& settings, const Plan& plan,
                                          int32_t index, const Device& device) {
    Arena weights;
    Arena host_weights;
    Arena steps;
    const Networks networks(file, plan, settings.speculation, index, device, weights, host_weights);
    std::vector<Operation> operations;
    lay_out(networks, OperationCollector(device, operations), plan.capacity, steps);
    return operations;
}

}  // namespace quern
