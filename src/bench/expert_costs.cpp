#include "bench/expert_costs.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <utility>
#include <vector>

#include "base/units.h"
#include "device/host_device.h"
#include "device/loader.h"

namespace quern::bench {
namespace {

/// More than a CPU's caches hold.
constexpr uint64_t timed_bytes = 384 * mebibyte;
constexpr uint64_t copied_at_once = 32 * mebibyte;
// For each expert. A single row would take another kernel.
constexpr int32_t few_rows = 2;
constexpr int32_t many_rows = 16;

double seconds_of(const std::function<void()>& work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Experts whose weights are all zero, in memory that both devices read.
class TimedExperts {
public:
    TimedExperts(Device& gpu, int32_t cpu_threads, const op::Experts& layer)
        : gpu_(gpu), cpu_(static_cast<HostDevice*>(open_device("CPU", {.threads = cpu_threads}).release())) {
        const op::FeedForward& routed = layer.routed;
        const auto stack_of = [&](const op::Linear& linear, int32_t count) {
            return Matrix{{}, linear.matrix.type, linear.matrix.rows / layer.count * count, linear.matrix.columns};
        };
        uint64_t expert_bytes = 0;
        for (const op::Linear& linear : {routed.gate, routed.up, routed.down})
            expert_bytes += cpu_->matrix_bytes(stack_of(linear, 1));
        const auto count = static_cast<int32_t>(std::clamp<uint64_t>(timed_bytes / expert_bytes, 1, layer.count));
        bytes_ = count * expert_bytes;
        const SharedBuffer shared = gpu.allocate_shared(bytes_);
        std::fill_n(shared.memory, bytes_, std::byte{});
        source_ = {shared.buffer};
        target_ = {gpu.allocate(copied_at_once)};

        Address next{cpu_->adopt({shared.memory, bytes_})};
        const auto placed = [&](const op::Linear& linear) {
            op::Linear stack{stack_of(linear, count)};
            if (stack.matrix.rows > 0) stack.matrix.data = std::exchange(next, next + cpu_->matrix_bytes(stack.matrix));
            return stack;
        };
        const int32_t rows = count * many_rows;
        const std::vector<float> values(size_t{1} * rows * layer.input.width, 1);
        std::vector<op::Choice> choices;
        for (int32_t row = 0; row < rows; ++row) choices.insert(choices.end(), {{row % count, 1}, {}});
        experts_ = {.input = {upload(values), layer.input.width},
                    .choices = upload(choices),
                    .count = count,
                    .used = 1,
                    .routed = {placed(routed.gate), placed(routed.up), placed(routed.down), routed.activation},
                    .residual = {.stream = upload(values)}};
        tables_ = {.counts = upload(std::vector<BatchCounts>(1)), .rows = upload(std::vector<BatchRow>(rows))};
        const Operation operation = experts_;
        SegmentSpec spec{{RowKind::prompt, rows}, tables_, {}, &operation, 1};
        spec.workspace = {cpu_->allocate(cpu_->workspace_bytes(spec))};
        segment_ = cpu_->record(spec);
    }

    /// Other programs may be using the machine, so the best of a few rounds counts.
    ExpertCosts costs() {
        double fetching = INFINITY;
        double few = INFINITY;
        double many = INFINITY;
        for (int32_t round = 0; round < 3; ++round) {
            fetching = std::min(fetching, seconds_of([&] { gpu_.wait(start_fetching(1)); }));
            few = std::min(few, multiplying_seconds(few_rows, fetching));
            many = std::min(many, multiplying_seconds(many_rows, fetching));
        }
        const double for_row = std::max(0.0, many - few) / (many_rows - few_rows);
        const double count = experts_.count;
        return {fetching / count, std::max(0.0, few - few_rows * for_row) / count, for_row / count};
    }

    void release() {
        for (const Address& place : {source_, target_}) gpu_.release(place.buffer);
    }

private:
    template <class T>
    Address upload(const std::vector<T>& values) {
        const Address place{cpu_->allocate(sizeof(T) * values.size())};
        cpu_->write(place, std::as_bytes(std::span(values)));
        return place;
    }

    Fence start_fetching(int32_t times) {
        for (int32_t time = 0; time < times; ++time) {
            for (uint64_t done = 0; done < bytes_; done += copied_at_once)
                gpu_.copy(target_, source_ + done, std::min(copied_at_once, bytes_ - done));
        }
        return gpu_.fence();
    }

    /// With the bus kept busy, since the two then compete for the host's memory.
    double multiplying_seconds(int32_t rows_of_each, double fetching_seconds) {
        constexpr double most_fetches = 8;
        *cpu_->at<BatchCounts>(tables_.counts) = {experts_.count * rows_of_each};
        const auto multiply = [&] { cpu_->run(segment_); };
        const double fetches = std::min(most_fetches, std::ceil(seconds_of(multiply) / fetching_seconds));
        const Fence fetched = start_fetching(static_cast<int32_t>(fetches));
        const double seconds = seconds_of(multiply);
        gpu_.wait(fetched);
        return seconds;
    }

    Device& gpu_;
    std::unique_ptr<HostDevice> cpu_;
    uint64_t bytes_ = 0;
    // On the GPU.
    Address source_;
    Address target_;
    // On the CPU.
    op::Experts experts_;
    BatchTables tables_;
    Segment segment_{};
};

}  // namespace

ExpertCosts time_experts(Device& gpu, int32_t cpu_threads, const op::Experts& layer) {
    TimedExperts experts(gpu, cpu_threads, layer);
    const ExpertCosts costs = experts.costs();
    experts.release();
    return costs;
}

}  // namespace quern::bench
