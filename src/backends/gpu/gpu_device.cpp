#include <map>

#include "backends/gpu/attention_parts.h"
#include "backends/gpu/expert_cache_recording.h"
#include "backends/gpu/layouts.h"
#include "backends/gpu/recorder.h"
#include "backends/gpu/side_copier.h"
#include "backends/gpu/transfers.h"
#include "base/fail.h"
#include "device/detached_copy.h"
#include "device/host_tiles.h"
#include "device/trace.h"

namespace quern::gpu {
namespace {

using Memory = Runtime::Memory;

constexpr uint64_t staging_bytes = 32 * mebibyte;

class GpuDevice final : public Device {
public:
    explicit GpuDevice(std::unique_ptr<Runtime> runtime)
        : runtime_(std::move(runtime)),
          transfers_(*runtime_, *runtime_, staging_bytes),
          side_copier_(std::make_shared<SideCopier>(runtime_)),
          weights_(runtime_->weights()) {
        if (weights_.uses_panels()) unpacked_ = runtime_->allocate(staging_bytes, Memory::device);
    }

    ~GpuDevice() override {
        try {
            runtime_->mark()();
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device has been reported already
        }
    }

    DeviceInfo info() const override {
        DeviceInfo info = runtime_->info();
        info.uses_host_tiles = !weights_.uses_panels();
        info.rounds_queries = has_integer_scores(runtime_->traits().unit_for(KernelFamily::attention), 256);
        for (const auto& [buffer, allocation] : buffers_) info.shared_bytes += allocation.pinned ? allocation.bytes : 0;
        return info;
    }

    uint64_t matrix_bytes(const Matrix& matrix) const override {
        return packed_bytes(matrix.type, matrix.rows, matrix.columns, weights_.uses_panels() && !matrix.on_host);
    }

    uint64_t activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const override {
        return std::max(gpu::activation_bytes(shape.rows, runtime_->is_small_batch(shape), role, width),
                        gpu::activation_bytes(std::min(shape.rows, max_generated_rows), true, role, width));
    }

    uint64_t workspace_bytes(const SegmentSpec& spec) const override {
        const Resolver nowhere = [](Address) { return nullptr; };
        SegmentSpec small_batch = spec;
        small_batch.shape.kind = RowKind::generated;
        small_batch.shape.rows = std::min(spec.shape.rows, max_generated_rows);
        small_batch.shape.spans = std::min(spec.shape.spans, small_batch.shape.rows);
        return std::max(record_segment(*runtime_, spec, nowhere, nullptr).most_used,
                        record_segment(*runtime_, small_batch, nowhere, nullptr).most_used);
    }

    Buffer allocate(uint64_t bytes) override {
        const auto buffer = static_cast<Buffer>(++last_handle_);
        buffers_[buffer] = {runtime_->allocate(std::max<uint64_t>(bytes, 1), Memory::device), bytes};
        return buffer;
    }

    SharedBuffer allocate_shared(uint64_t bytes) override {
        const auto buffer = static_cast<Buffer>(++last_handle_);
        buffers_[buffer] = {runtime_->allocate(std::max<uint64_t>(bytes, 1), Memory::pinned_host), bytes, true};
        return {buffer, buffers_[buffer].memory.get()};
    }

    void release(Buffer buffer) override {
        transfers_.finish();
        buffers_.erase(buffer);
    }

    void load_matrix(const Matrix& matrix, std::span<const std::byte> stored) override {
        const uint64_t row_bytes = stored_bytes(matrix.type, matrix.columns);
        constexpr int32_t together = host_tiles::tile_rows;
        const bool pinned = is_pinned(matrix.data);
        // On their way to the host, the panels share one buffer with the blocks that they are made from.
        const uint64_t room = staging_bytes / (pinned ? 2 : 1);
        const auto rows_at_once = static_cast<int32_t>(std::min<uint64_t>(
                                      room / matrix_bytes({{}, matrix.type, together, matrix.columns}), 16384)) *
                                  together;
        if (stored.size() != row_bytes * matrix.rows || rows_at_once == 0) {
            fail("a {} by {} matrix cannot be loaded from {} bytes", matrix.rows, matrix.columns, stored.size());
        }
        std::byte* destination = place(matrix.data, matrix_bytes(matrix));
        if (matrix.on_host) return pack_on_host(matrix, stored, false, destination);
        if (pinned && !repacks(matrix)) return pack_on_host(matrix, stored, weights_.uses_panels(), destination);
        for (int32_t first = 0; first < matrix.rows; first += rows_at_once) {
            const Matrix part{
                {}, matrix.type, std::min(rows_at_once, matrix.rows - first), matrix.columns, matrix.scale};
            std::byte* packed = pinned ? unpacked_.get() + room : destination;
            load_rows(packed, part, stored.subspan(first * row_bytes, part.rows * row_bytes));
            if (pinned) runtime_->copy(destination, packed, matrix_bytes(part), Runtime::Direction::to_host);
            destination += matrix_bytes(part);
        }
    }

    void write(Address destination, std::span<const std::byte> source) override {
        std::byte* target = place(destination, source.size());
        if (!is_pinned(destination)) return transfers_.write(target, source);
        // A bias beside its matrix on the host. Vulkan could not copy from the host to the host.
        transfers_.finish();
        std::ranges::copy(source, target);
    }

    void read(Address source, std::span<std::byte> destination) override {
        transfers_.read(place(source, destination.size()), destination);
    }

    void copy(Address destination, Address source, uint64_t bytes) override {
        if (bytes == 0) return;
        using enum Runtime::Direction;
        runtime_->copy(place(destination, bytes), place(source, bytes), bytes,
                       is_pinned(source) ? to_device : within_device);
    }

    CopyHandle detach_copy(CopyDirection direction, std::span<const CopyRange> ranges) override {
        Detached copy{side_copier_, direction};
        for (const auto& [address, host_offset, bytes] : ranges) {
            std::byte* start = place(address, bytes);
            copy.parts.push_back({{buffers_.at(address.buffer).memory, start}, host_offset, bytes});
        }
        copy.await_earlier_commands = runtime_->mark();
        return make_copy_handle(std::move(copy));
    }

    Segment record(const SegmentSpec& spec) override {
        if (spec.shape.kind == RowKind::generated && spec.shape.rows > max_generated_rows) {
            fail("a batch of generated rows holds at most {}, not {}", max_generated_rows, spec.shape.rows);
        }
        if (!tables_) {
            tables_ = runtime_->allocate(sizeof(tables::Tables), Memory::device);
            transfers_.write(tables_.get(), std::as_bytes(std::span(&tables::shared_tables, 1)));
            // Kernels read weights before they wait for what came earlier.
            transfers_.finish();
        }
        Recording recording = record_segment(
            *runtime_, spec, [&](Address address) { return address ? place(address, 0) : nullptr; },
            reinterpret_cast<tables::Tables*>(tables_.get()));
        if (recording.most_used > 0) place(spec.workspace, recording.most_used);
        Recorded recorded{std::move(recording.launches), std::move(recording.fetches),
                          fetch_slots_for(spec.shape.rows)};
        runtime_->prepare(recorded.launches);
        // Larger batches need no graph: each kernel runs for longer than it takes to start the next.
        if (spec.shape.rows <= max_generated_rows) recorded.replay = runtime_->capture(recorded.launches);
        const auto segment = static_cast<Segment>(++last_handle_);
        segments_[segment] = std::move(recorded);
        return segment;
    }

    void run(Segment segment) override {
        Recorded& recorded = segments_.at(segment);
        if (recorded.replay && !trace_.running()) return recorded.replay();
        leave_out_unwanted_experts(transfers_, recorded.fetches);
        const std::span launches(recorded.launches);
        const std::vector<Fetch>& fetches = recorded.fetches;
        const size_t fetch_slots = recorded.fetch_slots;
        for (size_t i = 0; i < std::min(fetch_slots, fetches.size()); ++i) runtime_->fetch(i, fetches[i]);
        size_t started = 0;
        for (size_t i = 0; i < fetches.size(); ++i) {
            start(launches.subspan(started, fetches[i].reader - started));
            runtime_->await_fetch(i % fetch_slots);
            start(launches.subspan(fetches[i].reader, 1));
            started = fetches[i].reader + 1;
            if (i + fetch_slots < fetches.size()) runtime_->fetch(i % fetch_slots, fetches[i + fetch_slots]);
        }
        start(launches.subspan(started));
    }

    void discard(Segment segment) override {
        transfers_.finish();
        segments_.erase(segment);
    }

    Fence fence() override { return transfers_.fence(); }
    void wait(Fence fence) override { transfers_.wait(fence); }
    ExportedBuffer export_buffer(Buffer buffer) override {
        const Allocation& allocation = buffers_.at(buffer);
        const std::optional<int32_t> index = runtime_->linkable_index();
        return index ? ExportedBuffer{allocation.memory.get(), allocation.bytes, *index, allocation.pinned}
                     : ExportedBuffer{};
    }

    Buffer import_buffer(const ExportedBuffer& exported) override {
        std::shared_ptr<std::byte> memory;
        if (exported.owner == ExportedBuffer::unpinned) {
            memory = runtime_->pin({exported.memory, exported.bytes});
        } else if (exported.on_host || exported.owner == runtime_->linkable_index() ||
                   runtime_->reach(exported.owner)) {
            memory = {exported.memory, [](std::byte*) {}};
        }
        if (!memory) return Buffer::none;
        const auto buffer = static_cast<Buffer>(++last_handle_);
        buffers_[buffer] = {std::move(memory), exported.bytes};
        return buffer;
    }

    // NOLINTBEGIN(performance-no-int-to-ptr): a signal crosses the plug-in's boundary as a number
    Signal signal() override {
        return static_cast<Signal>(reinterpret_cast<uintptr_t>(new std::shared_ptr<void>(runtime_->signal())));
    }

    void await(Signal signal) override {
        const std::unique_ptr<std::shared_ptr<void>> owned(reinterpret_cast<std::shared_ptr<void>*>(signal));
        runtime_->await(owned->get());
    }
    // NOLINTEND(performance-no-int-to-ptr)

    NcclId make_nccl_id() override { return runtime_->make_nccl_id(); }
    void join(const NcclId& id, int32_t rank, int32_t count) override { runtime_->join(id, rank, count); }

    void exchange(std::span<const PeerMessage> messages) override {
        std::vector<std::byte*> places;
        for (const PeerMessage& message : messages) places.push_back(place(message.place, message.bytes));
        runtime_->exchange(messages, places);
    }

    void start_trace() override { trace_.start(); }
    std::vector<KernelTrace> finish_trace() override { return trace_.finish(); }

private:
    struct Allocation {
        std::shared_ptr<std::byte> memory;
        uint64_t bytes = 0;
        bool pinned = false;
    };
    struct Recorded {
        std::vector<Launch> launches;
        std::vector<Fetch> fetches;
        size_t fetch_slots = 0;
        std::function<void()> replay;
    };
    struct Detached {
        /// It comes first, since it owns the runtime, which the others must not outlive.
        std::shared_ptr<SideCopier> copier;
        CopyDirection direction;
        std::vector<SideCopier::Part> parts;
        std::function<void()> await_earlier_commands;

        void operator()(std::byte* block) const {
            await_earlier_commands();
            copier->copy(direction, parts, block);
        }
    };

    std::byte* place(Address address, uint64_t bytes) const {
        const auto found = buffers_.find(address.buffer);
        if (found == buffers_.end()) fail("buffer {} is not allocated", static_cast<uint32_t>(address.buffer));
        const Allocation& allocation = found->second;
        if (address.offset > allocation.bytes || bytes > allocation.bytes - address.offset) {
            fail("{} bytes at offset {} do not fit a buffer of {} bytes", bytes, address.offset, allocation.bytes);
        }
        return allocation.memory.get() + address.offset;
    }

    bool is_pinned(Address address) const {
        const auto found = buffers_.find(address.buffer);
        return found != buffers_.end() && found->second.pinned;
    }

    /// Whether a kernel packs it, and not the host.
    bool repacks(const Matrix& matrix) const { return weights_.uses_panels() && !is_table_type(matrix.type); }

    void load_rows(std::byte* destination, const Matrix& part, std::span<const std::byte> stored) {
        if (repacks(part)) {
            transfers_.write(unpacked_.get(), stored);
            return runtime_->start(weights_.repack(unpacked_.get(), {destination, part.type, part.rows, part.columns}));
        }
        transfers_.write(destination, matrix_bytes(part),
                         [&](std::byte* pinned) { pack_on_host(part, stored, weights_.uses_panels(), pinned); });
    }

    void start(std::span<const Launch> launches) {
        if (!trace_.running()) {
            for (const Launch& launch : launches) runtime_->start(launch);
            return;
        }
        const std::vector<double> seconds = runtime_->time(launches);
        for (size_t i = 0; i < launches.size(); ++i) {
            trace_.add(launches[i].name, seconds[i], launches[i].bytes, launches[i].flops);
        }
    }

    std::shared_ptr<Runtime> runtime_;
    Transfers transfers_;
    std::shared_ptr<SideCopier> side_copier_;
    WeightKernels weights_;
    std::shared_ptr<std::byte> unpacked_;  ///< GGUF's blocks, on their way to panels
    std::shared_ptr<std::byte> tables_;
    std::map<Buffer, Allocation> buffers_;
    std::map<Segment, Recorded> segments_;
    uint32_t last_handle_ = 0;
    Trace trace_;
};

}  // namespace

std::unique_ptr<Device> make_device(std::unique_ptr<Runtime> runtime) {
    return std::make_unique<GpuDevice>(std::move(runtime));
}

}  // namespace quern::gpu
