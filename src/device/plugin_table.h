#pragma once

#include <cstddef>
#include <cstdint>

#include "device/device.h"

/// All that crosses between the program and a plug-in, which another compiler may have built: C functions and plain
/// structs. The functions mirror Backend and Device. Each returns false on failure, with the cause in `error`.
namespace quern::plugin {

/// Of the release's number and of the text of every header in this folder, so that no change to what crosses can go
/// unnoticed. The build generates it (cmake/interface_digest.cmake), and the program and each plug-in link their own.
uint64_t interface_digest();

/// The name of a plug-in's one export, a function that returns its table.
inline constexpr const char* entry_point = "quern_backend_table";

struct Failure {
    char message[512];
};

/// An open device.
struct Handle;

extern "C" {

struct Table {
    /// It comes first in every version.
    uint64_t interface_digest;

    /// `count` is how many devices there are; at most `capacity` of them are written.
    bool (*list)(DeviceInfo* devices, uint32_t capacity, uint32_t* count, Failure* error);
    bool (*open)(int32_t index, const DeviceOptions* options, Handle** device, Failure* error);
    void (*close)(Handle* device);

    bool (*info)(Handle*, DeviceInfo* info, Failure*);
    bool (*matrix_bytes)(Handle*, const Matrix* matrix, uint64_t* bytes, Failure*);
    bool (*activation_bytes)(Handle*, const BatchShape* shape, ActivationRole role, int32_t width, uint64_t* bytes,
                             Failure*);
    bool (*workspace_bytes)(Handle*, const SegmentSpec* spec, uint64_t* bytes, Failure*);
    bool (*allocate)(Handle*, uint64_t bytes, Buffer* buffer, Failure*);
    bool (*allocate_shared)(Handle*, uint64_t bytes, SharedBuffer* buffer, Failure*);
    bool (*release)(Handle*, Buffer buffer, Failure*);
    bool (*load_matrix)(Handle*, const Matrix* matrix, const std::byte* stored, uint64_t bytes, Failure*);
    bool (*write)(Handle*, const Address* destination, const std::byte* source, uint64_t bytes, Failure*);
    bool (*read)(Handle*, const Address* source, std::byte* destination, uint64_t bytes, Failure*);
    bool (*copy)(Handle*, const Address* destination, const Address* source, uint64_t bytes, Failure*);
    bool (*record)(Handle*, const SegmentSpec* spec, Segment* segment, Failure*);
    bool (*run)(Handle*, Segment segment, Failure*);
    bool (*discard)(Handle*, Segment segment, Failure*);
    bool (*fence)(Handle*, Fence* fence, Failure*);
    bool (*wait)(Handle*, Fence fence, Failure*);
    bool (*export_buffer)(Handle*, Buffer buffer, ExportedBuffer* exported, Failure*);
    bool (*import_buffer)(Handle*, const ExportedBuffer* exported, Buffer* buffer, Failure*);
    bool (*signal)(Handle*, Signal* signal, Failure*);
    bool (*await)(Handle*, Signal signal, Failure*);
    bool (*make_nccl_id)(Handle*, NcclId* id, Failure*);
    bool (*join)(Handle*, const NcclId* id, int32_t rank, int32_t count, Failure*);
    bool (*exchange)(Handle*, const PeerMessage* messages, uint64_t count, Failure*);

    bool (*start_trace)(Handle*, Failure*);
    /// The plug-in owns the result, until the device's next trace ends or it is closed.
    bool (*finish_trace)(Handle*, const KernelTrace** kernels, uint64_t* count, Failure*);
};

using EntryPoint = const Table* (*)();
}

}  // namespace quern::plugin
