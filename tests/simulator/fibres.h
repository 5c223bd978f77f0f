#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <functional>

#include "backends/gpu/launch.h"

/// Runs a block's threads as fibres on the calling thread. Lanes that part ways at a barrier are an Error.
namespace quern::simulator {

struct Place {
    int thread = 0;
    int threads = 0;
    int lanes = 0;
    gpu::Grid block;
};

const Place& place();

/// Shared memory starts as NaN.
void run_grid(gpu::Grid grid, int threads, int lanes, size_t shared_bytes,
              const std::function<void(std::byte*)>& kernel);
void sync_block();

using Slot = std::array<std::byte, 64>;
/// Returns what each lane of the warp gave.
const Slot* exchange_bytes(const void* given, size_t bytes);

template <class T>
class Exchange {
public:
    explicit Exchange(const T& given) : slots_(exchange_bytes(&given, sizeof given)) {
        static_assert(sizeof(T) <= sizeof(Slot));
    }

    T operator[](int lane) const {
        T value;
        std::memcpy(&value, slots_[lane].data(), sizeof value);
        return value;
    }

private:
    const Slot* slots_;
};

}  // namespace quern::simulator
