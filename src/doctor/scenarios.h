#pragma once

#include "device/delta_state.h"
#include "doctor/rig.h"

/// The scenarios that the conformance suite and `quern doctor` share.
namespace quern::doctor {

struct RowCase {
    RowKind kind;
    int32_t rows;
    int32_t padding;
};

/// Both halves of a layer, without the mixer. With `inputs`, the second half takes those, so that errors do not pile
/// up.
void feed_forward(Rig& rig, int32_t width, int32_t inner, const std::vector<TensorType>& types,
                  const std::vector<float>& start, const std::vector<float>& inputs = {});
Check feed_forward_check(const RowCase& rows, int32_t width, int32_t inner, const std::vector<TensorType>& types);

struct ExpertsCase {
    RowCase rows;
    int32_t width = 256;
    int32_t inner = 256;
    int32_t count = 5;
    int32_t used = 2;
    /// The routed gate and up, the routed down, and the shared expert.
    std::vector<TensorType> types{TensorType::q4_k, TensorType::q6_k, TensorType::q8_0};
    bool on_host = false;
};

/// The batch's rows are the last of `all_rows`.
void mix_experts(Rig& rig, const ExpertsCase& test, int32_t all_rows);
Check experts_check(const ExpertsCase& test);

struct AttentionCase {
    std::vector<SpanCase> spans{{1, 70}, {3, 0}};
    RowKind kind = RowKind::generated;
    int32_t heads = 6;
    int32_t kv_heads = 1;
    int32_t head_size = 64;
    TensorType key_type = TensorType::f16;
    TensorType value_type = TensorType::f16;
    bool qwen35 = true;
    bool adjacent_pairs = false;
    bool sinks = false;
    float soft_cap = 0;
    int32_t window = 0;
    bool sees_whole_span = false;
    op::KvSource kv_source = op::KvSource::keys_and_values;
    bool norms_values = false;
    bool gates_last = false;
    float rope_magnitude = 1;
    /// Of each row, at random. With none, attention is not sparse.
    int32_t selected_blocks = 0;

    int32_t width() const { return ((qwen35 ? 2 : 1) * heads + inputs_per_kv_head(kv_source) * kv_heads) * head_size; }

    AttentionCase as_prompt(std::vector<SpanCase> prompt_spans) const {
        AttentionCase prompt = *this;
        prompt.kind = RowKind::prompt;
        prompt.spans = std::move(prompt_spans);
        return prompt;
    }
};

op::Attention describe(Rig& rig, const AttentionCase& test, bool filled = true);
/// Which every batch that is not small will use.
op::Attention with_f16_copy(Rig& rig, op::Attention attention);
void attend(Rig& rig, op::Attention attention, const AttentionCase& test, const std::vector<float>& inputs);
Check attention_check(const AttentionCase& test, bool twice = true);

/// DeltaNet with random weights and states.
struct DeltaMixer {
    static constexpr int32_t state_floats = sizeof(DeltaHeadState) / sizeof(float);

    DeltaMixer(Rig& rig, int32_t key_heads, int32_t value_heads, int32_t slots, int32_t key_repeats = 1);
    int32_t width() const {
        return 2 * (delta_net.key_heads + delta_net.value_heads) * delta_head_size + 2 * delta_net.value_heads;
    }
    void run(Rig& rig);

    int32_t heads;
    op::DeltaNet delta_net;
};

Check delta_net_check(RowKind kind, const std::vector<SpanCase>& spans, int32_t key_heads, int32_t value_heads,
                      int32_t key_repeats = 1);

}  // namespace quern::doctor
