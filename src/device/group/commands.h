#pragma once

#include <cstdint>

#include "device/device.h"
#include "device/group/transport.h"

/// What a leader tells a worker. Most are the Device functions of the same name, followed by their arguments.
namespace quern::group {

enum class Command : uint8_t {
    // These get no reply, so their failure is the whole group's.
    write,
    read,
    copy,
    run,
    start_trace,
    exchange,
    quit,
    /// Its reply comes when the device has got there, with all that was read.
    fence,
    // The reply to each of these is whether it succeeded, and then its result or the reason.
    open,
    close,
    info,
    matrix_bytes,
    activation_bytes,
    workspace_bytes,
    allocate,
    allocate_shared,
    release,
    load_matrix,
    record,
    discard,
    finish_trace,
    export_buffer,
    import_buffer,
    make_nccl_id,
    join,
};

/// A transfer as its two workers need it.
struct WorkerTransfer : Transfer {
    /// Where the receiver finds the bytes: in a buffer that it has imported.
    Address seen;
    /// Where the sender puts them first, if they are staged.
    Address staging;
};

}  // namespace quern::group
