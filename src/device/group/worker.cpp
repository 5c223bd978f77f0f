#include "device/group/worker.h"

#include <algorithm>
#include <list>

#include "device/group/commands.h"

namespace quern::group {
namespace {

class Worker {
public:
    Worker(Mailbox& mailbox, int32_t index, const Opener& open) : mailbox_(mailbox), index_(index), open_(open) {}

    void work() {
        for (;;) {
            Message order = mailbox_.receive(leader, index_);
            const auto command = order.take<Command>();
            if (command == Command::quit) return;
            if (command <= Command::fence) {
                carry_out(command, order);
                continue;
            }
            Message reply;
            try {
                reply = answer(command, order);
            } catch (const std::exception& error) {
                reply = Message::of(false, std::span<const char>(std::string_view(error.what())));
            }
            mailbox_.send(index_, leader, std::move(reply));
        }
    }

private:
    void carry_out(Command command, Message& order) {
        if (command == Command::run) return device_->run(order.take<Segment>());
        if (command == Command::start_trace) return device_->start_trace();
        if (command == Command::fence) return report_reads();
        if (command == Command::exchange) {
            const auto transport = order.take<Transport>();
            const std::span parts = order.rest<WorkerTransfer>();
            return transport == Transport::relayed ? relay(parts)
                   : transport == Transport::nccl  ? hand_over(parts)
                                                   : pull(parts);
        }
        const auto place = order.take<Address>();
        if (command == Command::write) return device_->write(place, order.rest());
        const auto bytes = order.take<uint64_t>();
        if (command == Command::read) return device_->read(place, reads_.emplace_back(bytes));
        device_->copy(place, order.take<Address>(), bytes);
    }

    void report_reads() {
        device_->wait(device_->fence());
        Message reply;
        for (const auto& bytes : std::exchange(reads_, {}))
            std::ranges::copy(bytes, reply.extend(bytes.size()).begin());
        mailbox_.send(index_, leader, std::move(reply));
    }

    static SegmentSpec take_spec(Message& order) {
        auto spec = order.take<SegmentSpec>();
        spec.operations = order.rest<Operation>().data();
        return spec;
    }

    Message answer(Command command, Message& order) {
        const auto done = [](const auto&... result) { return Message::of(true, result...); };
        switch (command) {
            case Command::open: {
                const auto options = order.take<DeviceOptions>();
                device_ = open_({order.rest<char>().data(), order.rest().size()}, options);
                return done();
            }
            case Command::close:
                device_.reset();
                return done();
            case Command::info:
                return done(device_->info());
            case Command::matrix_bytes:
                return done(device_->matrix_bytes(order.take<Matrix>()));
            case Command::activation_bytes: {
                const auto shape = order.take<BatchShape>();
                const auto role = order.take<ActivationRole>();
                return done(device_->activation_bytes(shape, role, order.take<int32_t>()));
            }
            case Command::workspace_bytes:
                return done(device_->workspace_bytes(take_spec(order)));
            case Command::allocate:
                return done(device_->allocate(order.take<uint64_t>()));
            case Command::allocate_shared:
                return done(device_->allocate_shared(order.take<uint64_t>()));
            case Command::release:
                device_->release(order.take<Buffer>());
                return done();
            case Command::load_matrix: {
                const auto matrix = order.take<Matrix>();
                const auto lent = order.take<std::span<const std::byte>>();
                device_->load_matrix(matrix, lent.empty() ? order.rest() : lent);
                return done();
            }
            case Command::record:
                return done(device_->record(take_spec(order)));
            case Command::discard:
                device_->discard(order.take<Segment>());
                return done();
            case Command::finish_trace: {
                const std::vector<KernelTrace> kernels = device_->finish_trace();
                return done(std::span(kernels));
            }
            case Command::export_buffer:
                return done(device_->export_buffer(order.take<Buffer>()));
            case Command::import_buffer:
                return done(device_->import_buffer(order.take<ExportedBuffer>()));
            case Command::make_nccl_id:
                return done(device_->make_nccl_id());
            case Command::join: {
                const auto id = order.take<NcclId>();
                device_->join(id, index_, order.take<int32_t>());
                return done();
            }
            default:
                fail("a device got the unknown command {}", static_cast<int>(command));
        }
    }

    // Each sends all that it has before it waits for anything, so no two wait for each other.

    void relay(std::span<const WorkerTransfer> parts) {
        std::vector<std::byte> bytes;
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.from != index_) continue;
            if (bytes.empty()) {
                bytes.resize(transfer.bytes);
                device_->read(transfer.source, bytes);
                device_->wait(device_->fence());
            }
            mailbox_.send(index_, transfer.to, Message(bytes));
        }
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.to == index_)
                device_->write(transfer.destination, mailbox_.receive(transfer.from, index_).rest());
        }
    }

    void hand_over(std::span<const WorkerTransfer> parts) {
        std::vector<PeerMessage> messages;
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.from == index_) messages.push_back({transfer.to, true, transfer.source, transfer.bytes});
            if (transfer.to == index_) messages.push_back({transfer.from, false, transfer.destination, transfer.bytes});
        }
        device_->exchange(messages);
    }

    void pull(std::span<const WorkerTransfer> parts) {
        const auto tell = [&](int32_t other) { mailbox_.send(index_, other, Message::of(device_->signal())); };
        const auto follow = [&](int32_t other) { device_->await(mailbox_.receive(other, index_).take<Signal>()); };
        bool staged = false;
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.from != index_) continue;
            if (transfer.staging && !std::exchange(staged, true))
                device_->copy(transfer.staging, transfer.source, transfer.bytes);
            tell(transfer.to);
        }
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.to != index_) continue;
            follow(transfer.from);
            if (!transfer.destination) continue;
            device_->copy(transfer.destination, transfer.seen, transfer.bytes);
            tell(transfer.from);
        }
        // Nothing overwrites the source before it has been copied.
        for (const WorkerTransfer& transfer : parts) {
            if (transfer.from == index_ && transfer.destination) follow(transfer.to);
        }
    }

    Mailbox& mailbox_;
    int32_t index_;
    const Opener& open_;
    std::list<std::vector<std::byte>> reads_;
    std::unique_ptr<Device> device_;
};

}  // namespace

void work(Mailbox& mailbox, int32_t index, const Opener& open) {
    Worker worker(mailbox, index, open);
    try {
        worker.work();
    } catch (const std::exception& error) {
        mailbox.break_off(error.what());
        throw;
    }
}

}  // namespace quern::group
