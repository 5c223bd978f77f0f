// A fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE
#include "simulator/fibres.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <deque>
#include <memory>
#include <vector>

#include "base/fail.h"

namespace quern::simulator {
namespace {

enum class State { ready, at_exchange, at_barrier, finished };

/// It is started once, and then runs one thread of every block. Jumps switch to it, being far quicker than swapcontext.
struct Fibre {
    static constexpr size_t stack_bytes = 1 << 17;

    std::unique_ptr<std::byte[]> stack{new std::byte[stack_bytes]};
    std::jmp_buf resume;
    State state = State::ready;
    int exchanges = 0;
};

struct Machine {
    std::deque<Fibre> fibres;
    std::jmp_buf scheduler;
    Place place;
    std::function<void()> body;
    /// A lane may be one exchange ahead of another.
    Slot slots[2][32];
};

thread_local Machine machine;

void yield(State state) {
    Fibre& running = machine.fibres[machine.place.thread];
    running.state = state;
    if (_setjmp(running.resume) == 0) _longjmp(machine.scheduler, 1);
}

void serve() {
    for (;;) {
        yield(State::finished);
        machine.body();
    }
}

void add_fibre() {
    machine.place.thread = static_cast<int>(machine.fibres.size());
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {machine.fibres.emplace_back().stack.get(), 0, Fibre::stack_bytes};
    makecontext(&context, serve, 0);
    if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

[[gnu::noinline]] State resume(int thread) {
    machine.place.thread = thread;
    if (_setjmp(machine.scheduler) == 0) _longjmp(machine.fibres[thread].resume, 1);
    return machine.fibres[machine.place.thread].state;
}

/// Up to its next barrier or its end.
State run_warp(int first, int lanes) {
    for (;;) {
        const State state = resume(first);
        for (int lane = 1; lane < lanes; ++lane) {
            if (resume(first + lane) == state) continue;
            machine.fibres.clear();
            fail("lane {} of a warp parted from lane 0 at a barrier or a shuffle", lane);
        }
        if (state != State::at_exchange) return state;
    }
}

void run_block(int threads, int lanes) {
    std::vector<State> warps(threads / lanes, State::ready);
    while (std::any_of(warps.begin(), warps.end(), [](State state) { return state != State::finished; })) {
        for (int warp = 0; warp < threads / lanes; ++warp) {
            if (warps[warp] != State::finished) warps[warp] = run_warp(warp * lanes, lanes);
        }
    }
}

}  // namespace

const Place& place() {
    return machine.place;
}

void run_grid(gpu::Grid grid, int threads, int lanes, size_t shared_bytes,
              const std::function<void(std::byte*)>& kernel) {
    while (std::ssize(machine.fibres) < threads) add_fibre();
    std::vector<std::byte> shared(shared_bytes);
    machine.body = [&] { kernel(shared.data()); };
    for (int block = 0; block < grid.x * grid.y * grid.z; ++block) {
        std::fill(shared.begin(), shared.end(), std::byte{0xff});
        for (int thread = 0; thread < threads; ++thread) machine.fibres[thread].exchanges = 0;
        machine.place = {0, threads, lanes, {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y}};
        run_block(threads, lanes);
    }
}

void sync_block() {
    yield(State::at_barrier);
}

const Slot* exchange_bytes(const void* given, size_t bytes) {
    Slot* slots = machine.slots[machine.fibres[machine.place.thread].exchanges++ % 2];
    std::memcpy(slots[machine.place.thread % machine.place.lanes].data(), given, bytes);
    yield(State::at_exchange);
    return slots;
}

}  // namespace quern::simulator
