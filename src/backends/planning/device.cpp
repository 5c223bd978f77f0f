#include "backends/planning/device.h"

#include <fmt/format.h>

#include "backends/gpu/packed_gemm.h"
#include "backends/gpu/runtime.h"
#include "base/fail.h"

namespace quern::gpu {
namespace {

template <class... Arguments>
Launch nothing(Arguments... /*arguments*/) {
    return {};
}

class PlanningRuntime final : public Runtime {
public:
    explicit PlanningRuntime(uint64_t bytes, int32_t index) : bytes_(bytes), index_(index) {}

    DeviceInfo info() const override {
        DeviceInfo card{.description = "a card of that size",
                        .kind = DeviceKind::gpu,
                        .hypothetical = true,
                        .total_bytes = bytes_,
                        .free_bytes = bytes_,
                        .overhead_bytes = stream_driver_bytes,
                        .preferred_prompt_rows = 2048};
        fmt::format_to_n(card.name, sizeof card.name - 1, "Card{}", index_);
        return card;
    }
    /// More multiprocessors need more workspace, and few cards have more.
    DeviceTraits traits() const override {
        return {.multiprocessors = 128, .unit = MatrixUnit::cooperative, .attention_blocks = 4};
    }

    std::shared_ptr<std::byte> allocate(uint64_t /*bytes*/, Memory /*memory*/) override { return nullptr; }
    void copy(std::byte* /*to*/, const std::byte* /*from*/, uint64_t /*bytes*/, Direction /*direction*/) override {
        refuse();
    }
    void start(const Launch& /*launch*/) override { refuse(); }
    std::function<void()> mark() override {
        return [] {};
    }

    /// CUDA expands a long prompt's weights for cuBLASLt, and the others keep a scaled copy of the input.
    void record_gemm(Recording& recording, const GemmProduct& product) override {
        if (product.groups.experts == 0) {
            recording.measure(
                [&](Recording& trial) { record_expanded_gemm(trial, product, weights(), nothing<const Gemm&>); });
        }
        Runtime::record_gemm(recording, product);
    }

private:
    [[noreturn]] static void refuse() { fail("a card that is only planned for cannot run a model"); }

    uint64_t bytes_;
    int32_t index_;
};

}  // namespace

// The recorder's sizes do not depend on the kernels, so there are none.
// NOLINTBEGIN(readability-named-parameter)
// clang-format off
WeightKernels host_tile_kernels() { return {nullptr, nothing, nothing, nothing, nothing}; }
Launch scale_rows(const Batch&, const InputRows&, uint16_t*, float*) { return {}; }
Launch add_splits(const Batch&, const uint16_t*, int32_t, const OutputRows&) { return {}; }
Launch add_and_norm(const Batch&, const OutputRows&, const float*, const ResidualArgs&) { return {}; }
Launch reduce(const ReduceArgs&) { return {}; }
Launch layer_norm(const Batch&, float*, const float*, const RmsNorm&, const float*, const InputRows&) { return {}; }
Launch activate(const ActivateArgs&) { return {}; }
Launch head_norm(const Batch&, const float*, const RmsNorm&, float*, const InputRows&) { return {}; }
Launch join_hidden(const JoinHiddenArgs&) { return {}; }
Launch carry(const Batch&, const float*, int32_t, float*, int64_t) { return {}; }
Launch clear(const Batch&, float*, int32_t) { return {}; }
Launch convert(const Batch&, float*, const InputRows&, const OutputRows&, bool) { return {}; }
Launch route(const RouteArgs&) { return {}; }
Launch sort_pairs(const SortedPairs&) { return {}; }
Launch spread_rows(const SortedPairs&, const InputRows&, uint16_t*) { return {}; }
Launch mix_experts(const MixExperts&) { return {}; }
Launch prepare_attention(const AttentionArgs&) { return {}; }
Launch attend(const AttentionArgs&, const DeviceTraits&) { return {}; }
Launch finish_attention(const AttentionArgs&) { return {}; }
Launch delta_recurrence(const DeltaNetArgs&) { return {}; }
Launch delta_convolve(const DeltaNetArgs&) { return {}; }
Launch delta_solve(const DeltaNetArgs&, const DeviceTraits&) { return {}; }
Launch delta_scan(const DeltaNetArgs&, const DeviceTraits&) { return {}; }
Launch delta_gate(const DeltaNetArgs&) { return {}; }
Launch adjust_logits(const SampleArgs&) { return {}; }
Launch sample_tokens(const SampleArgs&) { return {}; }
// clang-format on
// NOLINTEND(readability-named-parameter)

}  // namespace quern::gpu

std::unique_ptr<quern::Device> quern::make_planning_device(uint64_t memory_bytes, int32_t index) {
    return gpu::make_device(std::make_unique<gpu::PlanningRuntime>(memory_bytes, index));
}
