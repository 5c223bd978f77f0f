#pragma once

// The host's side of CUDA and of HIP, whose interfaces differ in little but a prefix. The platform's queue.h comes
// first, and defines QUERN_API(name), `platform_name`, Queue with its `stream`, `check`, and pinned allocation.

#include <algorithm>

#include "backends/gpu/runtime.h"
#include "base/fail.h"

namespace quern::gpu {

/// What the two platforms report alike.
template <class Properties>
DeviceInfo describe_stream_device(int device, const Properties& properties) {
    size_t free = 0;
    size_t total = 0;
    int driver = 0;
    check(QUERN_API(SetDevice)(device), "choosing the device");
    check(QUERN_API(MemGetInfo)(&free, &total), "reading the free memory");
    check(QUERN_API(DriverGetVersion)(&driver), "reading the driver's version");
    DeviceInfo info{.kind = DeviceKind::gpu,
                    .integrated = properties.integrated != 0,
                    .pushes_to_host = true,
                    .total_bytes = total,
                    .free_bytes = free,
                    .overhead_bytes = stream_driver_bytes,
                    .taken_overhead_bytes = std::min<uint64_t>(total - free, stream_context_bytes),
                    .preferred_prompt_rows = properties.multiProcessorCount >= 100 ? 8192 : 2048};
    fmt::format_to_n(info.name, sizeof info.name - 1, "{}{}", platform_name, device);
    fmt::format_to_n(info.description, sizeof info.description - 1, "{}", properties.name);
    fmt::format_to_n(info.driver, sizeof info.driver - 1, "{} {}", platform_name, driver);
    fmt::format_to_n(info.bus_address, sizeof info.bus_address - 1, "{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                     properties.pciBusID, properties.pciDeviceID);
    return info;
}

class StreamRuntime : public Runtime {
public:
    explicit StreamRuntime(int device) : device_(device) {
        select();
        check(QUERN_API(StreamCreateWithFlags)(&queue_.stream, QUERN_API(StreamNonBlocking)), "creating a stream");
        check(QUERN_API(StreamCreateWithFlags)(&fetching_, QUERN_API(StreamNonBlocking)), "creating a stream");
    }

    ~StreamRuntime() override {
        for (const auto stream : {queue_.stream, fetching_}) static_cast<void>(QUERN_API(StreamDestroy)(stream));
    }

    std::shared_ptr<std::byte> allocate(uint64_t bytes, Memory memory) override {
        select();
        void* block = nullptr;
        const bool pinned = memory == Memory::pinned_host;
        const auto status = pinned ? allocate_pinned(&block, bytes) : QUERN_API(Malloc)(&block, bytes);
        if (status != QUERN_API(Success)) {
            fail("cannot allocate {} for {}{}: {}", format_bytes(bytes), platform_name, device_,
                 QUERN_API(GetErrorString)(status));
        }
        return {static_cast<std::byte*>(block), pinned ? free_pinned : QUERN_API(Free)};
    }

    void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction /*direction*/) override {
        select();
        check(QUERN_API(MemcpyAsync)(destination, source, bytes, QUERN_API(MemcpyDefault), queue_.stream), "a copy");
    }

    std::unique_ptr<CopyQueue> open_copy_queue() override { return std::make_unique<CopyStream>(*this); }

    void fetch(size_t slot, const Fetch& request) override {
        select();
        check(QUERN_API(StreamWaitEvent)(fetching_, record_event(QUERN_API(EventDisableTiming)).get(), 0), "a copy");
        for (const auto [offset, bytes] : request.pieces) {
            check(QUERN_API(MemcpyAsync)(request.slot + offset, request.source + offset, bytes,
                                         QUERN_API(MemcpyDefault), fetching_),
                  "a copy");
        }
        arrivals_[slot] = record_event(QUERN_API(EventDisableTiming), fetching_);
    }

    void await_fetch(size_t slot) override {
        check(QUERN_API(StreamWaitEvent)(queue_.stream, arrivals_[slot].get(), 0), "a copy");
    }

    void start(const Launch& launch) override {
        select();
        launch.start(queue_);
    }

    std::function<void()> mark() override {
        select();
        return [event = record_event(QUERN_API(EventDisableTiming))] {
            check(QUERN_API(EventSynchronize)(event.get()), "a step");
        };
    }

    std::optional<int32_t> linkable_index() const override { return device_; }

    bool reach(int32_t other) override {
        select();
        int possible = 0;
        check(QUERN_API(DeviceCanAccessPeer)(&possible, device_, other), "asking for peer access");
        if (possible == 0) return false;
        const auto status = QUERN_API(DeviceEnablePeerAccess)(other, 0);
        static_cast<void>(QUERN_API(GetLastError)());
        return status == QUERN_API(Success) || status == QUERN_API(ErrorPeerAccessAlreadyEnabled);
    }

    std::shared_ptr<void> signal() override {
        select();
        return record_event(QUERN_API(EventDisableTiming));
    }

    void await(void* signal) override {
        select();
        check(QUERN_API(StreamWaitEvent)(queue_.stream, static_cast<QUERN_API(Event_t)>(signal), 0),
              "waiting for another device");
    }

    std::function<void()> capture(std::span<const Launch> launches) override {
        select();
        QUERN_API(Graph_t) graph = nullptr;
        check(QUERN_API(StreamBeginCapture)(queue_.stream, QUERN_API(StreamCaptureModeThreadLocal)),
              "recording a graph");
        try {
            for (const Launch& launch : launches) launch.start(queue_);
        } catch (const Error&) {
            static_cast<void>(QUERN_API(StreamEndCapture)(queue_.stream, &graph));
            throw;
        }
        check(QUERN_API(StreamEndCapture)(queue_.stream, &graph), "recording a graph");
        const auto owned_graph = adopt(graph, QUERN_API(GraphDestroy));
        QUERN_API(GraphExec_t) executable = nullptr;
        check(instantiate_graph(&executable, graph), "preparing a graph");
        return [this, owned = adopt(executable, QUERN_API(GraphExecDestroy))] {
            select();
            check(QUERN_API(GraphLaunch)(owned.get(), queue_.stream), "starting a graph");
        };
    }

    std::vector<double> time(std::span<const Launch> launches) override {
        select();
        Queue serial{queue_.stream};
        std::vector events{record_event(QUERN_API(EventDefault))};
        for (const Launch& launch : launches) {
            launch.start(serial);
            events.push_back(record_event(QUERN_API(EventDefault)));
        }
        check(QUERN_API(EventSynchronize)(events.back().get()), "a step");
        std::vector<double> seconds;
        for (size_t i = 0; i < launches.size(); ++i) {
            float milliseconds = 0;
            check(QUERN_API(EventElapsedTime)(&milliseconds, events[i].get(), events[i + 1].get()), "timing");
            seconds.push_back(milliseconds / 1e3);
        }
        return seconds;
    }

protected:
    /// The current device belongs to a thread, and the engine loads on one and runs on another.
    void select() const { check(QUERN_API(SetDevice)(device_), "choosing the device"); }

    int device_;
    Queue queue_;

private:
    class CopyStream final : public CopyQueue {
    public:
        explicit CopyStream(const StreamRuntime& runtime) : runtime_(runtime) {
            runtime_.select();
            check(QUERN_API(StreamCreateWithFlags)(&stream_, QUERN_API(StreamNonBlocking)), "creating a stream");
        }
        ~CopyStream() override { static_cast<void>(QUERN_API(StreamDestroy)(stream_)); }

        void copy(std::byte* destination, const std::byte* source, uint64_t bytes, Direction /*direction*/) override {
            runtime_.select();
            check(QUERN_API(MemcpyAsync)(destination, source, bytes, QUERN_API(MemcpyDefault), stream_), "a copy");
        }

        std::function<void()> mark() override {
            runtime_.select();
            return [event = record_event(QUERN_API(EventDisableTiming), stream_)] {
                check(QUERN_API(EventSynchronize)(event.get()), "a copy");
            };
        }

    private:
        const StreamRuntime& runtime_;
        QUERN_API(Stream_t) stream_ = nullptr;
    };

    template <class Object, class Status>
    static std::shared_ptr<Object> adopt(Object* object, Status (*destroy)(Object*)) {
        return {object, [destroy](Object* owned) { static_cast<void>(destroy(owned)); }};
    }

    using Event = std::shared_ptr<std::remove_pointer_t<QUERN_API(Event_t)>>;

    Event record_event(unsigned flags) const { return record_event(flags, queue_.stream); }

    static Event record_event(unsigned flags, QUERN_API(Stream_t) stream) {
        QUERN_API(Event_t) event = nullptr;
        check(QUERN_API(EventCreateWithFlags)(&event, flags), "creating an event");
        auto owned = adopt(event, QUERN_API(EventDestroy));
        check(QUERN_API(EventRecord)(event, stream), "recording an event");
        return owned;
    }

    QUERN_API(Stream_t) fetching_ = nullptr;
    Event arrivals_[most_fetch_slots];
};

}  // namespace quern::gpu
