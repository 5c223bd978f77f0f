#pragma once

#include <cstdint>

#include "device/batch.h"
#include "device/memory.h"

/// The parts that operations share. The conventions of device/operations.h hold here too.
namespace quern::op {

struct NormWeights {
    Address weight;  ///< [width]
    float epsilon = 0;
};

/// matrix x + bias.
struct Linear {
    Matrix matrix;
    Address bias;  ///< optional, [matrix.rows]; in the device's own memory even where the matrix is on the host
    /// Where the matrix is in the host's memory: the bias again, in a shared buffer, for batches that the CPU
    /// multiplies.
    Address host_bias;
};

/// What lies between the two halves of an MLP. The gated ones join a gate g and a value u; the others take u alone.
enum class Activation : int32_t {
    swiglu,          ///< SiLU(g) u
    clamped_swiglu,  ///< g sigmoid(swiglu_slope g) (u + 1), after g = min(g, limit) and u = clamp(u, -limit, limit)
    geglu,           ///< gelu(g) u
    relu_squared,    ///< max(u, 0)^2
    gelu,            ///< u sigmoid(2 sqrt(2 / pi) (u + 0.044715 u^3)), which is the tanh form
    exact_gelu,      ///< u P(u), where P is the normal distribution function
    none,            ///< u
};

// The clamped SwiGLU is gpt-oss's, whose GGUF files do not state these.
inline constexpr float swiglu_limit = 7;
inline constexpr float swiglu_slope = 1.702F;

constexpr bool is_gated(Activation activation) {
    switch (activation) {
        case Activation::swiglu:
        case Activation::clamped_swiglu:
        case Activation::geglu:
            return true;
        case Activation::relu_squared:
        case Activation::gelu:
        case Activation::exact_gelu:
        case Activation::none:
            break;
    }
    return false;
}

/// How an operation's result y joins the residual stream. A norm without a weight is left out:
///
///   stream = (stream + N(y; post_norm)) scale      normed = N(stream; next_norm)
struct Residual {
    Address stream;  ///< [rows][width of y]
    NormWeights next_norm;
    Activations normed;  ///< input role; written only with a next norm
    NormWeights post_norm;
    float scale = 1;

    /// Whether y is added as it is, so that its terms may be added one by one, or by different operations.
    constexpr bool only_adds() const { return !post_norm.weight && scale == 1; }
};

/// A state that keeps something of each of a sequence's latest tokens, token t's in entry t % tokens. Rows that are
/// held back enter it too, and need no replay: whatever takes their places overwrites them, and older entries last long
/// enough. So no span may hold back more than max_held_prompt_rows.
struct TokenRing {
    static constexpr int32_t tokens = 64;
    /// How far an operation may look back from a span's first token.
    static constexpr int32_t reach = tokens - max_held_prompt_rows;

    Address states;  ///< slot s has its ring at states + s * slot_stride
    uint64_t slot_stride = 0;
};

}  // namespace quern::op
