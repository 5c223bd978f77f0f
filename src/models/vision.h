#pragma once

#include <vector>

#include "models/forward.h"
#include "models/weights.h"

namespace quern {

inline constexpr int32_t patch_side = 16;
inline constexpr int32_t patch_values = 3 * patch_side * patch_side;
inline constexpr int32_t cell_patches = 4;

/// An image is one span of patches, whose positions are (row, column, column).
struct VisionMemory {
    BatchTables tables;
    /// It starts as each patch's position embedding and bias.
    Address residual;
    Address normed;
    Address projected;
    Address mixed;
    /// In turn: the patches' pixels, one layer's keys and values, and the embeddings.
    Address passing;
};

/// Qwen3.5's vision encoder. Its widths are padded to sizes that the kernels take: heads and the inner width with
/// zeros, and the residual with its own mean, which only scales a LayerNorm's variance.
class VisionEncoder {
public:
    VisionEncoder(Weights& weights, int32_t model_width);

    /// Over patches, and then over cells.
    Pass patch_pass(const VisionMemory& memory) const;
    Pass cell_pass(const VisionMemory& memory) const;

    int32_t width() const { return patch_embedding_.rows; }
    /// The most values of a patch in any activations.
    int32_t widest() const;
    uint64_t passing_bytes(int32_t patches) const;
    /// A square grid of rows, with the patch embedding's bias added.
    Weights::Floats position_table;

private:
    struct Linear {
        Matrix matrix;
        Address bias;
    };
    struct Block {
        op::LayerNorm attention_norm;
        Linear joined;
        Linear attention_output;
        op::LayerNorm ffn_norm;
        Linear up;
        Linear down;
    };
    class Binding;

    Matrix patch_embedding_;
    op::Attention attention_;
    std::vector<Block> blocks_;
    op::LayerNorm final_norm_;
    Linear merger_up_;
    Linear merger_down_;
};

}  // namespace quern
