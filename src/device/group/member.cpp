#include "device/group/member.h"

#include <fmt/format.h>

#include <algorithm>

namespace quern::group {

Member::Member(Mailbox& mailbox, int32_t index, bool remote, std::string_view name, const DeviceOptions& options)
    : mailbox_(mailbox), index_(index), remote_(remote) {
    ask(Command::open, options, std::span(name));
}

Member::~Member() {
    try {
        // The destinations are gone.
        for (auto& reads : awaited_) reads.clear();
        ask(Command::close);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the group's failure has been reported already
    }
}

Message Member::reply() const {
    collect(fences_);
    Message answer = mailbox_.receive(index_, leader);
    if (answer.take<bool>()) return answer;
    fail("{}{}", remote_ ? fmt::format("rank {}: ", index_) : "",
         std::string_view(answer.rest<char>().data(), answer.rest().size()));
}

DeviceInfo Member::info() const {
    auto info = ask(Command::info).take<DeviceInfo>();
    if (remote_) fmt::format_to_n(info.name, sizeof info.name - 1, "{}@{}", std::string(info.name), index_);
    return info;
}

uint64_t Member::matrix_bytes(const Matrix& matrix) const {
    uint64_t& bytes = matrix_sizes_[{matrix.type, matrix.rows, matrix.columns, matrix.on_host}];
    if (bytes == 0) bytes = ask(Command::matrix_bytes, matrix).take<uint64_t>();
    return bytes;
}

uint64_t Member::activation_bytes(const BatchShape& shape, ActivationRole role, int32_t width) const {
    uint64_t& bytes = activation_sizes_[{shape.kind, shape.rows, role, width}];
    if (bytes == 0) bytes = ask(Command::activation_bytes, shape, role, width).take<uint64_t>();
    return bytes;
}

uint64_t Member::workspace_bytes(const SegmentSpec& spec) const {
    return ask(Command::workspace_bytes, spec, std::span(spec.operations, spec.operation_count)).take<uint64_t>();
}

SharedBuffer Member::allocate_shared(uint64_t bytes) {
    if (remote_) fail("rank {} cannot keep weights on its host", index_);
    return ask(Command::allocate_shared, bytes).take<SharedBuffer>();
}

void Member::load_matrix(const Matrix& matrix, std::span<const std::byte> stored) {
    // A worker of this process reads them where they are.
    const std::span<const std::byte> nothing;
    Message order = Message::of(Command::load_matrix, matrix);
    std::memcpy(order.extend(sizeof stored).data(), remote_ ? &nothing : &stored, sizeof stored);
    if (remote_) order.put(stored);
    mailbox_.send(leader, index_, std::move(order));
    reply();
}

void Member::read(Address source, std::span<std::byte> destination) {
    tell(Command::read, source, uint64_t{destination.size()});
    unfenced_.push_back(destination);
}

Segment Member::record(const SegmentSpec& spec) {
    return ask(Command::record, spec, std::span(spec.operations, spec.operation_count)).take<Segment>();
}

Fence Member::fence() {
    tell(Command::fence);
    awaited_.push_back(std::exchange(unfenced_, {}));
    return static_cast<Fence>(++fences_);
}

void Member::collect(uint64_t fence) const {
    for (; fences_ - awaited_.size() < fence; awaited_.pop_front()) {
        Message read = mailbox_.receive(index_, leader);
        for (const std::span destination : awaited_.front())
            std::ranges::copy(read.take_bytes(destination.size()), destination.begin());
    }
}

std::vector<KernelTrace> Member::finish_trace() {
    const Message kernels = ask(Command::finish_trace);
    return {kernels.rest<KernelTrace>().begin(), kernels.rest<KernelTrace>().end()};
}

}  // namespace quern::group
