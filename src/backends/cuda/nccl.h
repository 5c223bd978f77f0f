#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>

#include "device/device.h"

namespace quern::gpu {

/// One device's place in an NCCL communicator. The library is looked for at run time, so it is never required.
class Nccl {
public:
    static NcclId make_nccl_id();

    Nccl(const NcclId& id, int32_t rank, int32_t count);

    void exchange(std::span<const PeerMessage> messages, std::span<std::byte* const> places, cudaStream_t stream);

private:
    std::shared_ptr<void> communicator_;
};

}  // namespace quern::gpu
