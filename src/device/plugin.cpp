#include "device/plugin.h"

#include "base/dynamic_library.h"
#include "base/fail.h"
#include "device/plugin_table.h"

namespace quern {
namespace {

/// Calls a function of the table, turning its failure back into an Error.
template <class Function, class... Args>
void checked(Function* function, Args... args) {
    plugin::Failure failure;
    if (!function(args..., &failure)) throw Error(failure.message);
}

class PluginDevice final : public Device {
public:
    PluginDevice(const plugin::Table& table, int32_t index, const DeviceOptions& options) : table_(table) {
        checked(table_.open, index, &options, &handle_);
    }
    ~PluginDevice() override { table_.close(handle_); }

    DeviceInfo info() const override { return ask<DeviceInfo>(table_.info); }
    uint64_t matrix_bytes(const Matrix& matrix) const override { return ask<uint64_t>(table_.matrix_bytes, &matrix); }
    uint64_t activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const override {
        return ask<uint64_t>(table_.activation_bytes, &shape, role, width);
    }
    uint64_t workspace_bytes(const SegmentSpec& spec) const override {
        return ask<uint64_t>(table_.workspace_bytes, &spec);
    }

    Buffer allocate(uint64_t bytes) override { return ask<Buffer>(table_.allocate, bytes); }
    SharedBuffer allocate_shared(uint64_t bytes) override { return ask<SharedBuffer>(table_.allocate_shared, bytes); }
    void release(Buffer buffer) override { checked(table_.release, handle_, buffer); }
    void load_matrix(const Matrix& matrix, std::span<const std::byte> stored) override {
        checked(table_.load_matrix, handle_, &matrix, stored.data(), stored.size());
    }
    void write(Address destination, std::span<const std::byte> source) override {
        checked(table_.write, handle_, &destination, source.data(), source.size());
    }
    void read(Address source, std::span<std::byte> destination) override {
        checked(table_.read, handle_, &source, destination.data(), destination.size());
    }
    void copy(Address destination, Address source, uint64_t bytes) override {
        checked(table_.copy, handle_, &destination, &source, bytes);
    }

    Segment record(const SegmentSpec& spec) override { return ask<Segment>(table_.record, &spec); }
    void run(Segment segment) override { checked(table_.run, handle_, segment); }
    void discard(Segment segment) override { checked(table_.discard, handle_, segment); }
    Fence fence() override { return ask<Fence>(table_.fence); }
    void wait(Fence fence) override { checked(table_.wait, handle_, fence); }

    ExportedBuffer export_buffer(Buffer buffer) override { return ask<ExportedBuffer>(table_.export_buffer, buffer); }
    Buffer import_buffer(const ExportedBuffer& exported) override {
        return ask<Buffer>(table_.import_buffer, &exported);
    }
    Signal signal() override { return ask<Signal>(table_.signal); }
    void await(Signal signal) override { checked(table_.await, handle_, signal); }
    NcclId make_nccl_id() override { return ask<NcclId>(table_.make_nccl_id); }
    void join(const NcclId& id, int32_t rank, int32_t count) override {
        checked(table_.join, handle_, &id, rank, count);
    }
    void exchange(std::span<const PeerMessage> messages) override {
        checked(table_.exchange, handle_, messages.data(), messages.size());
    }

    void start_trace() override { checked(table_.start_trace, handle_); }
    std::vector<KernelTrace> finish_trace() override {
        const KernelTrace* kernels = nullptr;
        const auto count = ask<uint64_t>(table_.finish_trace, &kernels);
        return {kernels, kernels + count};
    }

private:
    template <class Result, class Function, class... Args>
    Result ask(Function* function, Args... args) const {
        Result result{};
        checked(function, handle_, args..., &result);
        return result;
    }

    const plugin::Table& table_;
    plugin::Handle* handle_ = nullptr;
};

}  // namespace

Plugin::Plugin(const std::string& path)
    : table_(reinterpret_cast<plugin::EntryPoint>(load_symbol(path, plugin::entry_point))()) {
    if (table_->interface_digest != plugin::interface_digest()) {
        fail("{} comes from another version of Quern (interface {:x}, where this program has {:x}); rebuild both", path,
             table_->interface_digest, plugin::interface_digest());
    }
}

std::vector<DeviceInfo> Plugin::list() const {
    constexpr uint32_t usual_most_devices = 16;
    std::vector<DeviceInfo> devices;
    uint32_t count = usual_most_devices;
    while (count > devices.size()) {
        devices.resize(count);
        checked(table_->list, devices.data(), count, &count);
    }
    devices.resize(count);
    return devices;
}

std::unique_ptr<Device> Plugin::open(int32_t index, const DeviceOptions& options) const {
    return std::make_unique<PluginDevice>(*table_, index, options);
}

}  // namespace quern
