#include "doctor/suites.h"

#include <fmt/core.h>

#include <bit>

#include "base/arithmetic.h"
#include "base/units.h"
#include "doctor/scenarios.h"

namespace quern::doctor {
namespace {

using enum ActivationRole;
using enum KernelFamily;
using enum RowKind;
using enum TensorType;

const AttentionCase heads_of_27b{.head_size = 256, .key_type = q8_0, .value_type = q8_0};

AttentionCase generating(std::vector<SpanCase> spans, AttentionCase test = heads_of_27b) {
    test.spans = std::move(spans);
    return test;
}

/// As the engine pads a batch.
RowCase generated_rows(int32_t rows) {
    return {generated, rows, static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(rows))) - rows};
}

Matrix filler_matrix(Rig& rig, TensorType type, int32_t rows, int32_t columns) {
    Matrix matrix{.type = type, .rows = rows, .columns = columns};
    matrix.data = rig.filler(rig.device().matrix_bytes(matrix));
    return matrix;
}

Activations filler_rows(Rig& rig, ActivationRole role, int32_t width) {
    return {rig.filler(rig.device().activation_bytes({prompt, rig.rows(), 1, 0}, role, width)), width};
}

RowKind kind_of(int32_t rows) {
    return rows <= max_generated_rows ? generated : prompt;
}

/// `divisor` shrinks the 27B.
Workload feed_forward_load(int32_t rows, TensorType type, int32_t divisor) {
    const int32_t width = round_up(5120 / divisor, 256);
    const int32_t inner = round_up(17408 / divisor, 256);
    return {fmt::format("feed-forward, {} x {}", rows, type_info(type).name), kind_of(rows) == generated ? gemv : gemm,
            3.0 * inner * static_cast<double>(stored_bytes(type, width)), 6.0 * rows * width * inner, [=](Rig& rig) {
                rig.set_batch(kind_of(rows), {{rows}});
                const Activations hidden = filler_rows(rig, input, inner);
                rig.add(op::GateUp{filler_rows(rig, input, width),
                                   {filler_matrix(rig, type, inner, width)},
                                   {filler_matrix(rig, type, inner, width)},
                                   hidden});
                rig.add(op::ProjectAdd{
                    hidden, {filler_matrix(rig, type, width, inner)}, {rig.filler(sizeof(float) * rows * width)}});
            }};
}

Workload attention_load(int32_t rows, int32_t past, int32_t kv_heads) {
    AttentionCase test = heads_of_27b;
    test.heads = 6 * (test.kv_heads = kv_heads);
    return {fmt::format("attention, {} x {} of q8_0", rows, past), attention,
            2.0 * past * kv_heads * static_cast<double>(stored_bytes(q8_0, 256)),
            4.0 * rows * (past + rows / 2.0) * test.heads * 256, [=](Rig& rig) {
                rig.set_batch(kind_of(rows), {{rows, past}});
                op::Attention operation = describe(rig, test, false);
                operation.cache.pages = rig.filler(operation.cache.page_bytes() * rig.pages());
                operation.input = filler_rows(rig, output, test.width());
                operation.output = filler_rows(rig, input, test.heads * 256);
                rig.add(operation);
            }};
}

Workload delta_net_load(int32_t rows, int32_t key_heads) {
    const int32_t heads = 3 * key_heads;
    return {fmt::format("DeltaNet, {}", rows), delta_net,
            2.0 * heads * sizeof(DeltaHeadState) + 2.0 * rows * 11 * key_heads * delta_head_size,
            6.0 * rows * heads * delta_head_size * delta_head_size, [=](Rig& rig) {
                rig.set_batch(kind_of(rows), {{rows, 1}});
                DeltaMixer mixer(rig, key_heads, heads, 1);
                mixer.delta_net.input = filler_rows(rig, output, mixer.width());
                mixer.delta_net.output = filler_rows(rig, input, heads * delta_head_size);
                rig.add(mixer.delta_net);
            }};
}

int32_t divisor_for(const DeviceInfo& device) {
    return device.preferred_prompt_rows >= 2048 ? 1 : device.preferred_prompt_rows >= 256 ? 4 : 256;
}

}  // namespace

std::vector<Check> short_checks(KernelFamily family) {
    std::vector<Check> checks;
    if (family == gemv) {
        for (int32_t rows = 1; rows <= 16; ++rows)
            checks.push_back(feed_forward_check(generated_rows(rows), 256, 256, {q4_0, q3_k, q6_k}));
        checks.push_back(experts_check({.rows = generated_rows(3), .types = {iq3_s, pq2_0, mxfp4}}));
    } else if (family == gemm) {
        checks.push_back(feed_forward_check({prompt, 67, 5}, 256, 256, {q4_k, q5_k, q8_0}));
        checks.push_back(experts_check({{prompt, 67, 5}, 128, 64, 3, 1, {nvfp4, q2_0, q4_0}}));
    } else if (family == attention) {
        for (int32_t rows = 1; rows <= 16; ++rows) checks.push_back(attention_check(generating({{rows, 47}}), false));
        checks.push_back(attention_check(heads_of_27b.as_prompt({{66, 9}})));
    } else {
        for (int32_t rows = 1; rows <= 16; ++rows) checks.push_back(delta_net_check(generated, {{rows, 5}}, 1, 1));
        checks.push_back(delta_net_check(prompt, {{70, 3}}, 1, 3));
    }
    return checks;
}

std::vector<Check> long_checks(KernelFamily family) {
    std::vector<Check> checks;
    if (family == gemv) {
        checks.push_back(feed_forward_check(generated_rows(2), 5120, 17408, {q4_0, q3_k, q6_k}));
        for (const TensorTypeInfo& info : tensor_types)
            checks.push_back(feed_forward_check(generated_rows(7), 768, 512, std::vector(3, info.type)));
    } else if (family == gemm) {
        checks.push_back(feed_forward_check({prompt, 65, 63}, 5120, 1024, {q4_0, q3_k, q6_k}));
        for (const TensorTypeInfo& info : tensor_types)
            checks.push_back(feed_forward_check({prompt, 300, 20}, 256, 512, std::vector(3, info.type)));
    } else if (family == attention) {
        AttentionCase whole = heads_of_27b;
        whole.heads = 6 * (whole.kv_heads = 4);
        checks.push_back(attention_check(whole.as_prompt({{200, 500}, {70, 0}})));
        checks.push_back(attention_check(generating({{3, 131072 + 62}}), false));
        for (const TensorType type : {f16, bf16, q5_1, q5_0, q4_1, q4_0}) {
            checks.push_back(attention_check(
                {.spans = {{2, 32768 + 63}}, .head_size = 256, .key_type = type, .value_type = type}, false));
        }
        checks.push_back(
            attention_check(AttentionCase{.heads = 1, .head_size = 256}.as_prompt({{65, 32768 + 40}}), false));
    } else {
        checks.push_back(delta_net_check(generated, {{4, 9}, {1, 0}}, 16, 48));
        checks.push_back(delta_net_check(prompt, {{333, 64}, {70, 0}}, 16, 48));
    }
    return checks;
}

double Workload::seconds_on(Device& device) const {
    Rig rig(device);
    prepare(rig);
    return rig.time();
}

void Workload::compile_on(Device& device) const {
    Rig rig(device);
    prepare(rig);
    rig.compile();
}

std::vector<Workload> workloads(const DeviceInfo& device) {
    const int32_t divisor = divisor_for(device);
    const int32_t rows = std::clamp(2048 / divisor / divisor, 72, 2048);
    const int32_t kv_heads = std::max(1, 4 / divisor);
    const int32_t key_heads = std::max(1, 16 / divisor);
    // Smaller weights would stay in a processor's cache.
    const int32_t gemv_divisor = divisor <= 4 && device.kind != DeviceKind::emulated ? 1 : divisor;
    return {feed_forward_load(1, q4_0, gemv_divisor),
            feed_forward_load(1, q3_k, gemv_divisor),
            feed_forward_load(8, q4_0, gemv_divisor),
            feed_forward_load(rows, q4_0, divisor),
            attention_load(rows, 8192 / divisor, kv_heads),
            attention_load(1, 65536 / divisor, kv_heads),
            delta_net_load(rows, key_heads),
            delta_net_load(1, key_heads)};
}

double measure_bandwidth(Device& device) {
    const DeviceInfo info = device.info();
    const uint64_t bytes = std::min({gibibyte, info.largest_buffer_bytes, info.free_bytes / 4}) / mebibyte * mebibyte;
    Rig rig(device);
    const Address source = rig.filler(bytes);
    const Address destination = rig.filler(bytes);
    return 2.0 * static_cast<double>(bytes) / seconds_for(device, [&] { device.copy(destination, source, bytes); });
}

double measure_matrix_rate(Device& device) {
    const int32_t size = std::max(128, 4096 / divisor_for(device.info()));
    Rig rig(device);
    rig.set_batch(prompt, {{size}});
    rig.add(op::Project{
        filler_rows(rig, input, size), {filler_matrix(rig, q4_0, size, size)}, 1, filler_rows(rig, output, size)});
    device.start_trace();
    rig.time();
    double best = 0;
    for (const KernelTrace& kernel : device.finish_trace()) best = std::max(best, kernel.flops / kernel.seconds);
    return best;
}

}  // namespace quern::doctor
