#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <tuple>

#include "device/group/commands.h"
#include "device/group/mailbox.h"

namespace quern::group {

/// A worker's device, as the leader sees it. Only what has a result waits for the worker.
class Member final : public Device {
public:
    Member(Mailbox& mailbox, int32_t index, bool remote, std::string_view name, const DeviceOptions& options);
    ~Member() override;

    DeviceInfo info() const override;
    uint64_t matrix_bytes(const Matrix& matrix) const override;
    uint64_t activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const override;
    uint64_t workspace_bytes(const SegmentSpec& spec) const override;

    Buffer allocate(uint64_t bytes) override { return ask(Command::allocate, bytes).take<Buffer>(); }
    SharedBuffer allocate_shared(uint64_t bytes) override;
    void release(Buffer buffer) override { ask(Command::release, buffer); }
    void load_matrix(const Matrix& matrix, std::span<const std::byte> stored) override;
    void write(Address destination, std::span<const std::byte> source) override {
        tell(Command::write, destination, source);
    }
    void read(Address source, std::span<std::byte> destination) override;
    void copy(Address destination, Address source, uint64_t bytes) override {
        tell(Command::copy, destination, bytes, source);
    }

    Segment record(const SegmentSpec& spec) override;
    void run(Segment segment) override { tell(Command::run, segment); }
    void discard(Segment segment) override { ask(Command::discard, segment); }
    Fence fence() override;
    void wait(Fence fence) override { collect(static_cast<uint64_t>(fence)); }

    ExportedBuffer export_buffer(Buffer buffer) override {
        return ask(Command::export_buffer, buffer).take<ExportedBuffer>();
    }
    Buffer import_buffer(const ExportedBuffer& exported) override {
        return ask(Command::import_buffer, exported).take<Buffer>();
    }
    NcclId make_nccl_id() override { return ask(Command::make_nccl_id).take<NcclId>(); }

    void start_trace() override { tell(Command::start_trace); }
    std::vector<KernelTrace> finish_trace() override;

    template <class... Arguments>
    void tell(Command command, const Arguments&... arguments) const {
        mailbox_.send(leader, index_, Message::of(command, arguments...));
    }

    /// The reply to the command that was told last.
    Message reply() const;

private:
    template <class... Arguments>
    Message ask(Command command, const Arguments&... arguments) const {
        tell(command, arguments...);
        return reply();
    }

    void collect(uint64_t fence) const;

    Mailbox& mailbox_;
    int32_t index_;
    bool remote_;
    std::vector<std::span<std::byte>> unfenced_;
    /// The destinations of the reads before each fence that has not been answered.
    mutable std::deque<std::vector<std::span<std::byte>>> awaited_;
    uint64_t fences_ = 0;
    // Planning asks the same thousands of times.
    mutable std::map<std::tuple<TensorType, int32_t, int32_t, bool>, uint64_t> matrix_sizes_;
    mutable std::map<std::tuple<RowKind, int32_t, ActivationRole, int32_t>, uint64_t> activation_sizes_;
};

}  // namespace quern::group
