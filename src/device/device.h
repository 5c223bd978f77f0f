#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "device/batch.h"
#include "device/memory.h"
#include "device/operations.h"

namespace quern {

enum class DeviceKind : uint32_t {
    gpu,
    cpu,
    /// The reference, or GPU kernels running on a CPU. It can be named, but is never the default.
    emulated,
};

/// The kernels of which a back end may have several versions.
enum class KernelFamily : uint32_t { gemv, gemm, attention, delta_net };
inline constexpr size_t kernel_families = 4;

enum class KernelLevel : uint32_t {
    best,
    /// On a GPU, only the shared kernels: no vendor library, nothing for one architecture. On x86, only AVX2.
    portable,
    /// No matrix instructions either.
    plain,
};

/// These spellings are stored in verdict files and shown in the doctor's JSON.
constexpr const char* name_of(KernelFamily family) {
    constexpr const char* names[]{"narrow_products", "wide_products", "attention", "delta_net"};
    return names[static_cast<size_t>(family)];
}

constexpr const char* name_of(KernelLevel level) {
    return level == KernelLevel::best ? "best" : level == KernelLevel::portable ? "portable" : "plain";
}

struct KernelChoice {
    KernelLevel level = KernelLevel::best;
    /// Which of the candidate tile shapes; see DeviceInfo::tile_shapes.
    int32_t tile_shape = 0;
};

struct DeviceInfo {
    char name[32] = {};  ///< what `-dev` takes: CPU, CUDA0, Vulkan0, Reference
    char description[128] = {};
    char driver[128] = {};
    /// What would make it faster, if anything is known to.
    char advice[192] = {};
    /// As in 0000:03:00.0, where it is known. It shows when two back ends offer one card.
    char bus_address[16] = {};
    DeviceKind kind = DeviceKind::cpu;
    /// Whether a GPU's memory is the host's.
    bool integrated = false;
    /// Whether it is only planned for, and the machine does not have it.
    bool hypothetical = false;
    /// Whether it has vendor-specific kernels, so that its best level differs from the portable one.
    bool has_own_kernels = false;
    /// Whether, as it was opened, it keeps all matrices as device/host_tiles.h says, so that the CPU can read them too.
    bool uses_host_tiles = false;
    /// Whether, as it was opened, its attention may round queries to bytes, to multiply q8_0 and q4_0 keys in integers.
    bool rounds_queries = false;
    /// Whether it takes an op::Push whose board is in the host's memory, and one whose targets are in other devices'.
    bool pushes_to_host = false;
    bool pushes_to_peers = false;
    uint64_t total_bytes = 0;
    uint64_t free_bytes = 0;
    /// The host's memory that a GPU holds for this process.
    uint64_t shared_bytes = 0;
    /// What this process holds beyond its budget on the card, where the driver tells. The driver keeps it on the host.
    uint64_t spilled_bytes = 0;
    /// What the driver and the back end take on top of the buffers: code, graphs, staging.
    uint64_t overhead_bytes = 0;
    /// The part of that which `free_bytes` lacks already, since it takes a context to ask.
    uint64_t taken_overhead_bytes = 0;
    uint64_t largest_buffer_bytes = UINT64_MAX;
    /// The prompt batch at which the device nears its full speed.
    int32_t preferred_prompt_rows = 0;
    /// For each family, the candidates among which only a measurement on the device can choose.
    int32_t tile_shapes[kernel_families] = {1, 1, 1, 1};

    constexpr uint64_t used_bytes() const { return total_bytes - std::min(total_bytes, free_bytes); }
};

/// The precision of a long prompt's matrix products.
enum class Products : uint8_t {
    /// To a device this is bf16. A model's first load may replace it with int8: see app/product_choice.h.
    automatic,
    /// 16-bit floats on a GPU; on a CPU, inputs in 8 bits with a scale for every 16.
    bf16,
    /// Lossy: 8-bit integers with one scale for each row.
    int8,
    /// Lossier: 8-bit floats. A GPU that cannot is refused; a CPU ignores it.
    fp8,
};

/// Of what a device then does, as `--products` spells it.
constexpr const char* name_of(Products products) {
    return products == Products::int8 ? "int8" : products == Products::fp8 ? "fp8" : "bf16";
}

struct DeviceOptions {
    /// Threads of a CPU device; 0 means one for each physical core.
    int32_t threads = 0;
    KernelChoice kernels[kernel_families];
    Products products = Products::automatic;
    /// Keeps a CPU device's memory from being swapped out.
    bool locks_memory = false;
    /// Whether a segment's workspace must also serve it without lossy products, which may take far more.
    bool compares_products = false;

    constexpr const KernelChoice& operator[](KernelFamily family) const { return kernels[static_cast<size_t>(family)]; }
    constexpr KernelChoice& operator[](KernelFamily family) { return kernels[static_cast<size_t>(family)]; }
    constexpr void set_level(KernelLevel level) {
        for (KernelChoice& choice : kernels) choice.level = level;
    }
    constexpr KernelLevel lowest_level() const {
        KernelLevel lowest = KernelLevel::best;
        for (const KernelChoice& choice : kernels) lowest = std::max(lowest, choice.level);
        return lowest;
    }
};

/// The work of one device on one batch.
struct SegmentSpec {
    BatchShape shape;
    BatchTables tables;
    Address workspace;  ///< at least Device::workspace_bytes; segments may share it
    const Operation* operations = nullptr;
    uint32_t operation_count = 0;
    /// Whether DeviceOptions::products applies. It is only ever checked on a language model.
    bool allows_lossy_products = true;
};

struct SharedBuffer {
    Buffer buffer = Buffer::none;
    std::byte* memory = nullptr;
};

/// A buffer as another device of the same back end and process may import it. Without `memory`, none can.
struct ExportedBuffer {
    /// The owner of ordinary host memory, whose start and size are multiples of `unpinned_alignment`.
    static constexpr int32_t unpinned = -1;
    static constexpr uint64_t unpinned_alignment = 65536;

    std::byte* memory = nullptr;
    uint64_t bytes = 0;
    int32_t owner = 0;  ///< the device's index in its back end
    bool on_host = false;
};

/// A point in a device's queue, for which one other device of the same back end and process may wait, once.
enum class Signal : uintptr_t { none = 0 };

/// NCCL's unique id. The devices that join with the same one form a communicator, in whichever processes they are.
struct NcclId {
    bool valid = false;
    char bytes[128] = {};
};

struct PeerMessage {
    int32_t peer = 0;
    bool outgoing = false;
    Address place;
    uint64_t bytes = 0;
};

enum class Segment : uint32_t {};

/// A point in a device's queue.
enum class Fence : uint64_t {};

/// Bytes of a device, and where they lie in a block of the host's memory.
struct CopyRange {
    Address place;
    uint64_t host_offset = 0;
    uint64_t bytes = 0;
};

enum class CopyDirection : uint32_t { to_host, to_device };

/// A copy that any thread may carry out. device/detached_copy.h makes and owns these.
struct CopyHandle {
    void* context = nullptr;
    /// Is called once. It copies to or from `block`, or with none it only frees the context. On failure it returns
    /// false, with the cause in `error`.
    bool (*end)(void* context, std::byte* block, char* error, uint64_t error_bytes) = nullptr;
};

/// One kernel's totals since tracing began.
struct KernelTrace {
    char name[48] = {};
    uint64_t launches = 0;
    double seconds = 0;
    double bytes = 0;  ///< the least that it had to move, or 0 where that is not known
    double flops = 0;
};

/// One queue on one device, used from one thread at a time. Commands take effect in order and may return before they
/// have run. Every failure is an Error. A new method also goes into device/calls.h.
class Device {
public:
    Device() = default;
    Device(const Device&) = delete;
    Device& operator=(const Device&) = delete;
    virtual ~Device() = default;

    virtual DeviceInfo info() const = 0;

    // Sizes for the memory plan. They read no Address, so they can be asked before anything is allocated. What
    // suffices for a shape suffices for every smaller one of its kind.
    virtual uint64_t matrix_bytes(const Matrix& matrix) const = 0;
    virtual uint64_t activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const = 0;
    virtual uint64_t workspace_bytes(const SegmentSpec& spec) const = 0;

    /// The contents are undefined. Buffers and segments still alive are freed with the device.
    virtual Buffer allocate(uint64_t bytes) = 0;
    /// The host's memory, for matrices that are `on_host`. Only prompts of more than max_generated_rows may multiply
    /// with those, and not in a Head or a Route.
    virtual SharedBuffer allocate_shared(uint64_t bytes) = 0;
    /// Waits for the queue first.
    virtual void release(Buffer buffer) = 0;

    /// Fills `matrix.data` from rows of blocks as GGUF stores them, at any alignment. Repacking loses nothing.
    /// Any multiple of 32 rows can be used as a matrix, and the remaining rows follow it. `stored` may be freed on
    /// return.
    virtual void load_matrix(const Matrix& matrix, std::span<const std::byte> stored) = 0;

    // Transfers need no alignment.
    /// `source` may be freed on return.
    virtual void write(Address destination, std::span<const std::byte> source) = 0;
    /// `destination` must stay alive until, and is filled by, the wait for any later fence.
    virtual void read(Address source, std::span<std::byte> destination) = 0;
    /// The ranges do not overlap.
    virtual void copy(Address destination, Address source, uint64_t bytes) = 0;
    /// Prepares a copy that another thread then carries out: after the commands so far, and beside later ones, which
    /// must not conflict with it. Without a context in the result, the host cannot reach this device but by its queue.
    virtual CopyHandle detach_copy(CopyDirection /*direction*/, std::span<const CopyRange> /*ranges*/) { return {}; }

    /// Chooses kernels and prepares them for replay. It keeps no pointer into `spec` and allocates no device memory.
    virtual Segment record(const SegmentSpec& spec) = 0;
    virtual void run(Segment segment) = 0;
    /// Waits for the queue first.
    virtual void discard(Segment segment) = 0;

    virtual Fence fence() = 0;
    /// Returns when every command before the fence has finished.
    virtual void wait(Fence fence) = 0;

    // For several devices; see device/group/group.h. A back end without these leaves the host to relay everything.

    virtual ExportedBuffer export_buffer(Buffer /*buffer*/) { return {}; }
    /// None if this device cannot reach it. It may be copied from and be a part of a Reduce. Its owner frees it.
    virtual Buffer import_buffer(const ExportedBuffer& /*exported*/) { return Buffer::none; }
    virtual Signal signal() { return Signal::none; }
    /// Holds back later commands, but not the host.
    virtual void await(Signal /*signal*/) {}
    /// Not valid if NCCL is not installed.
    virtual NcclId make_nccl_id() { return {}; }
    /// Joins the communicator, and returns when all `count` ranks have.
    virtual void join(const NcclId& /*id*/, int32_t /*rank*/, int32_t /*count*/) {}
    /// Each peer makes the matching call.
    virtual void exchange(std::span<const PeerMessage> /*messages*/) {}

    /// Times every kernel, which may slow the device, until finish_trace.
    virtual void start_trace() = 0;
    virtual std::vector<KernelTrace> finish_trace() = 0;
};

}  // namespace quern
