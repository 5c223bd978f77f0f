#include "backends/gpu/runtime.h"

#include <algorithm>
#include <chrono>

#include "backends/gpu/gemm_recording.h"
#include "backends/gpu/int8_recording.h"

namespace quern::gpu {

bool Runtime::is_small_batch(const BatchShape& shape) const {
    // Without a matrix unit, integer dot products are several times as fast as a GEMM.
    if (shape.kind == RowKind::generated || traits().unit_for(KernelFamily::gemm) == MatrixUnit::none)
        return shape.rows <= max_generated_rows;
    return shape.rows <= most_gemv_prompt_rows();
}

int32_t Runtime::most_gemv_prompt_rows() const {
    return weights().uses_panels() ? 32 : traits().unit == MatrixUnit::mma ? 8 : 16;
}

std::vector<GemmForm> Runtime::gemm_forms(const GemmProduct& product, bool /*allows_lossy*/) {
    return {{0, [&](Recording& target) { record_packed_gemm(*this, target, product); }}};
}

int32_t Runtime::expert_block_rows(int32_t pairs, int32_t experts, bool /*on_device*/) const {
    // Half again the average, so that most experts need one block and decode their weights once.
    return gemm_block_rows(*this, std::min(ceil_div(3 * pairs, 2 * experts), 128));
}

void Runtime::record_gemm(Recording& recording, const GemmProduct& product) {
    std::vector<GemmForm> forms = gemm_forms(product, recording.allows_lossy_products);
    if (recording.allows_lossy_products && allows_int8(*this, product))
        forms.push_back({least_int8_rows, [&](Recording& target) { record_int8_gemm(*this, target, product); }});
    std::erase_if(forms, [&](const GemmForm& form) { return form.least_rows > product.batch.shape.rows; });
    // The workspace must also serve the forms that smaller batches take.
    int32_t fewest_rows = forms.back().least_rows;
    for (auto form = forms.rbegin() + 1; form != forms.rend(); ++form) {
        if (form->least_rows < fewest_rows || traits().options.compares_products) recording.measure(form->record);
        fewest_rows = std::min(fewest_rows, form->least_rows);
    }
    forms.back().record(recording);
}

std::function<void()> Runtime::capture(std::span<const Launch> launches) {
    return [this, kept = std::vector(launches.begin(), launches.end())] {
        for (const Launch& launch : kept) start(launch);
    };
}

std::vector<double> Runtime::time(std::span<const Launch> launches) {
    std::vector<double> seconds;
    mark()();
    for (const Launch& launch : launches) {
        const auto before = std::chrono::steady_clock::now();
        start(launch);
        mark()();
        seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - before).count());
    }
    return seconds;
}

}  // namespace quern::gpu
