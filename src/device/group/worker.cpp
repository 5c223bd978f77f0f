#include "device/group/worker.h"

#include <algorithm>
#include <list>

#include "device/group/commands.h"

namespace quern::group {
namespace {

class Worker {
public:
    Worker(Post& post, int32_t own, const Opener& open) : post_(post), own_(own), open_(open) {}

    void work() {
        for (;;) {
            Message order = post_.receive(leader, own_);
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
            post_.send(own_, leader, std::move(reply));
        }
    }

private:
    void carry_out(Command command, Message& order) {
        if (command == Command::run) return device_->run(order.take<Segment>());
        if (command == Command::start_trace) return device_->start_trace();
        if (command == Command::fence) return report_reads();
        if (command == Command::exchange) {
            const auto transport = order.take<Transport>();
            const std::span legs = order.rest<Leg>();
            return transport == Transport::relayed ? relay(legs)
                   : transport == Transport::nccl  ? hand_over(legs)
                                                   : pull(legs);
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
        post_.send(own_, leader, std::move(reply));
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
            case Command::invite:
                return done(device_->invite());
            case Command::join: {
                const auto invitation = order.take<Invitation>();
                device_->join(invitation, own_, order.take<int32_t>());
                return done();
            }
            default:
                fail("a device got the unknown command {}", static_cast<int>(command));
        }
    }

    // Each sends all that it has before it waits for anything, so no two wait for each other.

    void relay(std::span<const Leg> legs) {
        std::vector<std::byte> bytes;
        for (const Leg& leg : legs) {
            if (leg.from != own_) continue;
            if (bytes.empty()) {
                bytes.resize(leg.bytes);
                device_->read(leg.source, bytes);
                device_->wait(device_->fence());
            }
            post_.send(own_, leg.to, Message(bytes));
        }
        for (const Leg& leg : legs) {
            if (leg.to == own_) device_->write(leg.destination, post_.receive(leg.from, own_).rest());
        }
    }

    void hand_over(std::span<const Leg> legs) {
        std::vector<PeerMessage> messages;
        for (const Leg& leg : legs) {
            if (leg.from == own_) messages.push_back({leg.to, true, leg.source, leg.bytes});
            if (leg.to == own_) messages.push_back({leg.from, false, leg.destination, leg.bytes});
        }
        device_->exchange(messages);
    }

    void pull(std::span<const Leg> legs) {
        const auto tell = [&](int32_t other) { post_.send(own_, other, Message::of(device_->signal())); };
        const auto follow = [&](int32_t other) { device_->await(post_.receive(other, own_).take<Signal>()); };
        bool staged = false;
        for (const Leg& leg : legs) {
            if (leg.from != own_) continue;
            if (leg.staging && !std::exchange(staged, true)) device_->copy(leg.staging, leg.source, leg.bytes);
            tell(leg.to);
        }
        for (const Leg& leg : legs) {
            if (leg.to != own_) continue;
            follow(leg.from);
            if (!leg.destination) continue;
            device_->copy(leg.destination, leg.seen, leg.bytes);
            tell(leg.from);
        }
        // Nothing overwrites the source before it has been copied.
        for (const Leg& leg : legs) {
            if (leg.from == own_ && leg.destination) follow(leg.to);
        }
    }

    Post& post_;
    int32_t own_;
    const Opener& open_;
    std::list<std::vector<std::byte>> reads_;
    std::unique_ptr<Device> device_;
};

}  // namespace

void work(Post& post, int32_t own, const Opener& open) {
    Worker worker(post, own, open);
    try {
        worker.work();
    } catch (const std::exception& error) {
        post.break_off(error.what());
        throw;
    }
}

}  // namespace quern::group
