// Route of backends/gpu/kernels.h. A block takes a row. Each expert counts those that beat it, which gives its rank.
#version 460
#include "common.glsl"
#include "batch.glsl"

const int SOFTMAX = 0, SIGMOID = 1;
/// op::least_score_sum.
const float LEAST_SCORE_SUM = 1e-20;

layout(constant_id = 8) const int EXPERTS = 1;
layout(constant_id = 9) const int USED = 1;
layout(constant_id = 10) const bool SMALL_BATCH = false;
layout(constant_id = 11) const int SCORING = SOFTMAX;
layout(constant_id = 12) const bool NEEDS_DENOMINATOR = false;
layout(constant_id = 13) const bool RENORMALISES = true;
layout(constant_id = 14) const bool GATES_SHARED = true;
layout(constant_id = 15) const float SCALE = 1;
// Which of the optional vectors are present.
layout(constant_id = 16) const bool HAS_BIAS = false;
layout(constant_id = 17) const bool HAS_SELECTION_BIAS = false;
layout(constant_id = 18) const bool HAS_EXPERT_SCALES = false;

layout(push_constant) uniform Arguments {
    Counts counts;
    Choices choices;
    Address products;
    ConstFloats bias;
    ConstFloats selection_bias;
    ConstFloats expert_scales;
    int stride;
};

shared int ranked[EXPERTS];
/// With their logits as weights.
shared Choice best[USED];

float largest = -3e38;
float denominator = 1;

float product_of(int expert) { return load_value(OutputRows(products, stride, SMALL_BATCH), block_x(), expert); }
float logit_of(int expert) { return HAS_BIAS ? product_of(expert) + bias.at[expert] : product_of(expert); }

float score_of(float logit) {
    if (SCORING == SIGMOID) return sigmoid(logit);
    return NEEDS_DENOMINATOR ? exp(logit - largest) / denominator : exp(logit - best[0].weight);
}

void main() {
    if (block_x() >= counts.rows) return;
    if (NEEDS_DENOMINATOR) {
        for (int i = thread(); i < EXPERTS; i += THREADS) largest = max(largest, logit_of(i));
        largest = max_block(largest);
        float sum = 0;
        for (int i = thread(); i < EXPERTS; i += THREADS) sum += exp(logit_of(i) - largest);
        denominator = sum_block(sum);
    }
    // Integers in the order of the floats, since a driver may compare a NaN in any way, and ranks must stay distinct.
    for (int i = thread(); i < EXPERTS; i += THREADS) {
        const int bits = floatBitsToInt(HAS_SELECTION_BIAS ? score_of(logit_of(i)) + selection_bias.at[i] : logit_of(i));
        ranked[i] = bits < 0 ? -(bits & 0x7fffffff) : bits;
    }
    const int first = block_x() * (USED + 1);
    if (thread() == 0) choices.at[first + USED] = Choice(0, GATES_SHARED ? sigmoid(product_of(EXPERTS)) : 1);
    barrier();
    for (int i = thread(); i < EXPERTS; i += THREADS) {
        const int candidate_merit = ranked[i];
        int rank = 0;
        for (int other = 0; other < EXPERTS; ++other) rank += int(other < i ? ranked[other] >= candidate_merit : ranked[other] > candidate_merit);
        if (rank < USED) best[rank] = Choice(i, logit_of(i));
    }
    barrier();
    if (thread() >= USED) return;
    float weight = score_of(best[thread()].weight);
    if (RENORMALISES) {
        float total = 0;
        for (int i = 0; i < USED; ++i) total += score_of(best[i].weight);
        weight /= total + LEAST_SCORE_SUM;
    }
    if (HAS_EXPERT_SCALES) weight *= expert_scales.at[best[thread()].expert];
    choices.at[first + thread()] = Choice(best[thread()].expert, weight * SCALE);
}
