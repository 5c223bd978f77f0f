#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace quern::cpu {

/// Threads that stay ready between a step's kernels by spinning briefly, and sleep between steps.
class ThreadPool {
public:
    /// The calling thread is one of them.
    explicit ThreadPool(int32_t threads);
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;
    ~ThreadPool();

    int32_t threads() const { return threads_; }

    /// Calls `task(index, thread)` for each index below `count`. Tasks must not throw.
    template <class Task>
    void run(int32_t count, const Task& task) {
        run(count, &task, [](const void* erased, int32_t index, int32_t thread) {
            (*static_cast<const Task*>(erased))(index, thread);
        });
    }

private:
    using Call = void (*)(const void*, int32_t, int32_t);

    void run(int32_t count, const void* task, Call call);
    void take_tasks(int32_t thread);
    void work(int32_t thread);

    int32_t threads_;
    const void* task_ = nullptr;
    Call call_ = nullptr;
    int32_t count_ = 0;
    /// The caller waits for tasks, never for threads, so one that the system has set aside holds up nobody.
    alignas(64) std::atomic<int32_t> untaken_ = 0;
    alignas(64) std::atomic<int32_t> unfinished_ = 0;
    alignas(64) std::atomic<int32_t> round_ = 0;
    std::atomic<bool> closing_ = false;
    std::vector<std::thread> workers_;
};

}  // namespace quern::cpu
