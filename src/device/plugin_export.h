#pragma once

#include <algorithm>
#include <cstdio>
#include <exception>
#include <memory>
#include <vector>

#include "device/backend.h"
#include "device/plugin_table.h"

/// The plug-in's side of the table. It needs only the standard library, so any compiler can build it.
namespace quern::plugin {

struct Handle {
    std::unique_ptr<Device> device;
    std::vector<KernelTrace> trace;
};

/// Runs `action`, turning an exception into a message.
template <class Action>
bool guarded(Failure* error, Action&& action) noexcept {
    try {
        action();
        return true;
    } catch (const std::exception& exception) {
        std::snprintf(error->message, sizeof error->message, "%s", exception.what());
    } catch (...) {
        std::snprintf(error->message, sizeof error->message, "the back end failed without naming a cause");
    }
    return false;
}

/// Gives a call's arguments in order.
struct ArgumentReader {
    const void* const* next;

    template <class Value>
    Value operator()(std::type_identity<Value> /*type*/) {
        return *static_cast<const Value*>(*next++);
    }

    template <class Element>
    std::span<Element> operator()(std::type_identity<std::span<Element>> /*type*/) {
        const auto& plain = *static_cast<const PlainSpan<Element>*>(*next++);
        return {plain.data, plain.size};
    }
};

template <auto method>
bool serve(Handle* handle, const void* const* arguments, void* result, Failure* error) {
    return guarded(error, [&] {
        using Result = ResultOf<method>;
        const auto call = [&] { return call_with<method>(*handle->device, ArgumentReader{arguments}); };
        if constexpr (std::is_void_v<Result>) {
            static_cast<void>(result);
            call();
        } else if constexpr (std::is_same_v<Result, std::vector<KernelTrace>>) {
            handle->trace = call();
            *static_cast<PlainSpan<const KernelTrace>*>(result) = {handle->trace.data(), handle->trace.size()};
        } else {
            static_assert(std::is_trivially_copyable_v<Result>);
            *static_cast<Result*>(result) = call();
        }
    });
}

template <Backend (*backend)()>
bool list_devices(DeviceInfo* devices, uint32_t capacity, uint32_t* count, Failure* error) {
    return guarded(error, [&] {
        const std::vector<DeviceInfo> found = backend().list();
        *count = static_cast<uint32_t>(found.size());
        std::copy_n(found.begin(), std::min(capacity, *count), devices);
    });
}

template <Backend (*backend)()>
bool open_handle(int32_t index, const DeviceOptions* options, Handle** handle, Failure* error) {
    return guarded(error, [&] { *handle = new Handle{backend().open(index, *options), {}}; });
}

template <Backend (*backend)(), auto... methods>
Table make_table(CallList<methods...> /*calls*/) {
    return {interface_digest(),
            list_devices<backend>,
            open_handle<backend>,
            [](Handle* handle) { delete handle; },
            {serve<methods>...}};
}

}  // namespace quern::plugin

#ifdef _WIN32
#define QUERN_VISIBLE __declspec(dllexport)
#else
#define QUERN_VISIBLE __attribute__((visibility("default")))
#endif

/// Defines a plug-in's entry point. Use it once, outside any namespace, with an expression of type quern::Backend.
#define QUERN_EXPORT_BACKEND(...)                                                                          \
    static quern::Backend quern_exported_backend() {                                                       \
        return __VA_ARGS__;                                                                                \
    }                                                                                                      \
    extern "C" QUERN_VISIBLE const quern::plugin::Table* quern_backend_table() {                           \
        static const auto table = quern::plugin::make_table<quern_exported_backend>(quern::DeviceCalls{}); \
        return &table;                                                                                     \
    }
