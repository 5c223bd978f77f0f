#include "device/plugin.h"

#include <array>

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

template <class Value>
const Value& as_plain(const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value>);
    return value;
}

template <class Element>
PlainSpan<Element> as_plain(std::span<Element> elements) {
    return {elements.data(), elements.size()};
}

class PluginDevice final : public DeviceProxy<PluginDevice> {
public:
    PluginDevice(const plugin::Table& table, int32_t index, const DeviceOptions& options) : table_(table) {
        checked(table_.open, index, &options, &handle_);
    }
    ~PluginDevice() override { table_.close(handle_); }

    template <auto method, class... Arguments>
    ResultOf<method> send(const Arguments&... arguments) const {
        using Result = ResultOf<method>;
        constexpr uint32_t index = DeviceCalls::index_of<method>();
        if constexpr (std::is_void_v<Result>) {
            cross(index, nullptr, as_plain(arguments)...);
        } else if constexpr (std::is_same_v<Result, std::vector<KernelTrace>>) {
            PlainSpan<const KernelTrace> trace;
            cross(index, &trace, as_plain(arguments)...);
            return Result(trace.data, trace.data + trace.size);
        } else {
            Result result{};
            cross(index, &result, as_plain(arguments)...);
            return result;
        }
    }

private:
    template <class... Plain>
    void cross(uint32_t index, void* result, const Plain&... arguments) const {
        const std::array<const void*, sizeof...(Plain)> pointers{&arguments...};
        checked(table_.calls[index], handle_, pointers.data(), result);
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
