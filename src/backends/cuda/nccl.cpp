#include "backends/cuda/nccl.h"

#include <cstring>

#include "base/dynamic_library.h"
#include "base/fail.h"

namespace quern::gpu {
namespace {

// The little of NCCL 2's interface that is used, so that building needs no header of it.
struct UniqueId {
    char bytes[128];
};
constexpr int nccl_bytes = 0;

template <class Function>
Function* find(const char* name) {
    return reinterpret_cast<Function*>(load_symbol("libnccl.so.2", name));
}

void check(int status) {
    if (status != 0) fail("NCCL failed: {}", find<const char*(int)>("ncclGetErrorString")(status));
}

}  // namespace

NcclId Nccl::make_nccl_id() {
    NcclId id;
    try {
        id.valid = find<int(char*)>("ncclGetUniqueId")(id.bytes) == 0;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is not installed
    }
    return id;
}

Nccl::Nccl(const NcclId& id, int32_t rank, int32_t count) {
    UniqueId unique{};
    std::memcpy(unique.bytes, id.bytes, sizeof unique.bytes);
    void* made = nullptr;
    check(find<int(void**, int, UniqueId, int)>("ncclCommInitRank")(&made, count, unique, rank));
    communicator_ = {made, find<int(void*)>("ncclCommAbort")};
}

void Nccl::exchange(std::span<const PeerMessage> messages, std::span<std::byte* const> places, cudaStream_t stream) {
    using Move = int(void*, size_t, int, int, void*, cudaStream_t);
    static auto* const start = find<int()>("ncclGroupStart");
    static auto* const send = find<Move>("ncclSend");
    static auto* const receive = find<Move>("ncclRecv");
    static auto* const end = find<int()>("ncclGroupEnd");
    check(start());
    for (size_t i = 0; i < messages.size(); ++i) {
        const PeerMessage& message = messages[i];
        check((message.outgoing ? send : receive)(places[i], message.bytes, nccl_bytes, message.peer,
                                                  communicator_.get(), stream));
    }
    check(end());
}

}  // namespace quern::gpu
