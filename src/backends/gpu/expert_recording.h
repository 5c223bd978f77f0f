#pragma once

#include "backends/gpu/runtime.h"

namespace quern::gpu {

/// op::Experts, as kernels take it. The routed matrices are the first expert's.
struct Experts {
    Batch batch;
    InputRows input;
    Choices choices;
    int32_t count = 0;
    // Gate, up and down. One that is absent repeats the other.
    PackedMatrix routed[3];
    PackedMatrix shared[3];
    float* residual = nullptr;
    Norm norm;
    InputRows normed;
};

void record_experts(Runtime& runtime, Recording& recording, const Experts& experts);

/// The format of a narrow batch's input role.
InputRows narrow_rows(std::byte* place, int32_t rows, int32_t width, const WeightKernels& weights);

}  // namespace quern::gpu
