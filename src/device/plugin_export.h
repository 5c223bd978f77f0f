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

template <Backend (*backend)()>
void export_backend(Table& table) {
    table.list = [](DeviceInfo* devices, uint32_t capacity, uint32_t* count, Failure* error) {
        return guarded(error, [&] {
            const std::vector<DeviceInfo> found = backend().list();
            *count = static_cast<uint32_t>(found.size());
            std::copy_n(found.begin(), std::min(capacity, *count), devices);
        });
    };
    table.open = [](int32_t index, const DeviceOptions* options, Handle** handle, Failure* error) {
        return guarded(error, [&] { *handle = new Handle{backend().open(index, *options), {}}; });
    };
    table.close = [](Handle* handle) { delete handle; };
}

inline void export_sizes(Table& table) {
    table.info = [](Handle* handle, DeviceInfo* info, Failure* error) {
        return guarded(error, [&] { *info = handle->device->info(); });
    };
    table.matrix_bytes = [](Handle* handle, const Matrix* matrix, uint64_t* bytes, Failure* error) {
        return guarded(error, [&] { *bytes = handle->device->matrix_bytes(*matrix); });
    };
    table.activation_bytes = [](Handle* handle, const BatchShape* shape, ActivationRole role, int32_t width,
                                uint64_t* bytes, Failure* error) {
        return guarded(error, [&] { *bytes = handle->device->activation_bytes(*shape, role, width); });
    };
    table.workspace_bytes = [](Handle* handle, const SegmentSpec* spec, uint64_t* bytes, Failure* error) {
        return guarded(error, [&] { *bytes = handle->device->workspace_bytes(*spec); });
    };
}

inline void export_memory(Table& table) {
    table.allocate = [](Handle* handle, uint64_t bytes, Buffer* buffer, Failure* error) {
        return guarded(error, [&] { *buffer = handle->device->allocate(bytes); });
    };
    table.allocate_shared = [](Handle* handle, uint64_t bytes, SharedBuffer* buffer, Failure* error) {
        return guarded(error, [&] { *buffer = handle->device->allocate_shared(bytes); });
    };
    table.release = [](Handle* handle, Buffer buffer, Failure* error) {
        return guarded(error, [&] { handle->device->release(buffer); });
    };
    table.load_matrix = [](Handle* handle, const Matrix* matrix, const std::byte* stored, uint64_t bytes,
                           Failure* error) {
        return guarded(error, [&] { handle->device->load_matrix(*matrix, {stored, bytes}); });
    };
    table.write = [](Handle* handle, const Address* to, const std::byte* from, uint64_t bytes, Failure* error) {
        return guarded(error, [&] { handle->device->write(*to, {from, bytes}); });
    };
    table.read = [](Handle* handle, const Address* from, std::byte* to, uint64_t bytes, Failure* error) {
        return guarded(error, [&] { handle->device->read(*from, {to, bytes}); });
    };
    table.copy = [](Handle* handle, const Address* to, const Address* from, uint64_t bytes, Failure* error) {
        return guarded(error, [&] { handle->device->copy(*to, *from, bytes); });
    };
}

inline void export_queue(Table& table) {
    table.record = [](Handle* handle, const SegmentSpec* spec, Segment* segment, Failure* error) {
        return guarded(error, [&] { *segment = handle->device->record(*spec); });
    };
    table.run = [](Handle* handle, Segment segment, Failure* error) {
        return guarded(error, [&] { handle->device->run(segment); });
    };
    table.discard = [](Handle* handle, Segment segment, Failure* error) {
        return guarded(error, [&] { handle->device->discard(segment); });
    };
    table.fence = [](Handle* handle, Fence* fence, Failure* error) {
        return guarded(error, [&] { *fence = handle->device->fence(); });
    };
    table.wait = [](Handle* handle, Fence fence, Failure* error) {
        return guarded(error, [&] { handle->device->wait(fence); });
    };
    table.start_trace = [](Handle* handle, Failure* error) {
        return guarded(error, [&] { handle->device->start_trace(); });
    };
    table.finish_trace = [](Handle* handle, const KernelTrace** kernels, uint64_t* count, Failure* error) {
        return guarded(error, [&] {
            handle->trace = handle->device->finish_trace();
            *kernels = handle->trace.data();
            *count = handle->trace.size();
        });
    };
}

inline void export_links(Table& table) {
    table.export_buffer = [](Handle* handle, Buffer buffer, ExportedBuffer* exported, Failure* error) {
        return guarded(error, [&] { *exported = handle->device->export_buffer(buffer); });
    };
    table.import_buffer = [](Handle* handle, const ExportedBuffer* exported, Buffer* buffer, Failure* error) {
        return guarded(error, [&] { *buffer = handle->device->import_buffer(*exported); });
    };
    table.signal = [](Handle* handle, Signal* signal, Failure* error) {
        return guarded(error, [&] { *signal = handle->device->signal(); });
    };
    table.await = [](Handle* handle, Signal signal, Failure* error) {
        return guarded(error, [&] { handle->device->await(signal); });
    };
    table.make_nccl_id = [](Handle* handle, NcclId* id, Failure* error) {
        return guarded(error, [&] { *id = handle->device->make_nccl_id(); });
    };
    table.join = [](Handle* handle, const NcclId* id, int32_t rank, int32_t count, Failure* error) {
        return guarded(error, [&] { handle->device->join(*id, rank, count); });
    };
    table.exchange = [](Handle* handle, const PeerMessage* messages, uint64_t count, Failure* error) {
        return guarded(error, [&] { handle->device->exchange({messages, count}); });
    };
}

template <Backend (*backend)()>
Table make_table() {
    Table table{};
    table.interface_digest = interface_digest();
    export_backend<backend>(table);
    export_sizes(table);
    export_memory(table);
    export_queue(table);
    export_links(table);
    return table;
}

}  // namespace quern::plugin

#ifdef _WIN32
#define QUERN_VISIBLE __declspec(dllexport)
#else
#define QUERN_VISIBLE __attribute__((visibility("default")))
#endif

/// Defines a plug-in's entry point. Use it once, outside any namespace, with an expression of type quern::Backend.
#define QUERN_EXPORT_BACKEND(...)                                                                      \
    static quern::Backend quern_exported_backend() {                                                   \
        return __VA_ARGS__;                                                                            \
    }                                                                                                  \
    extern "C" QUERN_VISIBLE const quern::plugin::Table* quern_backend_table() {                       \
        static const quern::plugin::Table table = quern::plugin::make_table<quern_exported_backend>(); \
        return &table;                                                                                 \
    }
