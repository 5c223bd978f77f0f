#pragma once

#include <cstddef>
#include <cstdint>

#include "device/calls.h"

/// All that crosses between the program and a plug-in, which another compiler may have built: C functions and plain
/// structs. Each function returns false on failure, with the cause in `error`.
namespace quern::plugin {

/// Of the release's number and of the text of every header in this folder, so that no change to what crosses can go
/// unnoticed. The build generates it (cmake/interface_digest.cmake), and the program and each plug-in link a copy.
uint64_t interface_digest();

/// The name of a plug-in's one export, a function that returns its table.
inline constexpr const char* entry_point = "quern_backend_table";

struct Failure {
    char message[512];
};

/// An open device.
struct Handle;

extern "C" {

/// One of Device's methods. `arguments` points to each of its arguments, and `result` to room for what it returns. A
/// span crosses as a PlainSpan. So does a trace, which the plug-in keeps until the device's next trace ends.
using Call = bool (*)(Handle* device, const void* const* arguments, void* result, Failure* error);

struct Table {
    /// It comes first in every version.
    uint64_t interface_digest;

    /// `count` is how many devices there are; at most `capacity` of them are written.
    bool (*list)(DeviceInfo* devices, uint32_t capacity, uint32_t* count, Failure* error);
    bool (*open)(int32_t index, const DeviceOptions* options, Handle** device, Failure* error);
    void (*close)(Handle* device);

    /// In the order of DeviceCalls.
    Call calls[DeviceCalls::size];
};

using EntryPoint = const Table* (*)();
}

}  // namespace quern::plugin
