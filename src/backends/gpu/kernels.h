#pragma once

#include <algorithm>

#include "backends/gpu/launch.h"
#include "backends/gpu/operands.h"
#include "device/delta_state.h"
#include "device/operations.h"
#include "device/sampling.h"

/// The kernels' arguments. A struct named XArgs is op::X, with device pointers in place of addresses.
namespace quern::gpu {

/// Choices `first` to `end` of each row, where choice `used` is the shared expert. A row together with one of its
/// choices is called a pair, and is numbered by its index in `table`.
struct ChoiceRange {
    const op::Choice* table = nullptr;
    int32_t used = 0;
    int32_t first = 0;
    int32_t end = 1;

    constexpr int32_t taken() const { return end - first; }
};

/// op::Activation, after the biases of the products that it takes.
struct ActivationArgs {
    op::Activation function = op::Activation::swiglu;
    /// Optional. Of the gate and then the up matrix, or of the up matrix alone. Experts' lie one after the other.
    const float* biases[2] = {};
};

/// op::Residual.
struct ResidualArgs {
    float* stream = nullptr;
    RmsNorm next_norm;
    InputRows normed;
    RmsNorm post_norm;
    float scale = 1;
};

/// One part of the experts, such as the down matrix. Its bytes are a multiple of 16, or 0 if there is no such part.
struct CopiedPart {
    const std::byte* source = nullptr;
    std::byte* destination = nullptr;
    int32_t bytes = 0;
};

/// The experts that a cache has missed, as in ExpertCacheHeader.
struct MissedExperts {
    const int32_t* moves = nullptr;
    const int32_t* count = nullptr;
    /// From the layer's first expert. The copy of their last part has it, and enters their slots.
    int32_t* slots = nullptr;
};

// GEMV: the products of a small batch, which are bound by reading the weights.

struct Matvec {
    enum class Ending : int32_t {
        store,     ///< into `output`, the matrices side by side
        activate,  ///< into `next`; the matrices are gate and up, or up alone
        add,       ///< into `residual`, and with `next_weight` into `next` as a half-done norm
    };

    Ending ending = Ending::store;
    const int32_t* row_count = nullptr;
    int32_t most_rows = 0;
    InputRows input;
    PackedMatrix matrices[op::max_joined_matrices];
    int32_t count = 0;
    float* output = nullptr;  ///< or the residual
    int32_t output_stride = 0;
    const float* next_weight = nullptr;
    InputRows next;
    /// If some are used, the product is routed: each pair is a job of one row, and its output row has its number.
    /// An activation reads the batch's rows, and a store the pairs'. The matrices are those of the first expert, with
    /// the others below them, and from index 2 those of the shared one.
    ChoiceRange choices;
    ActivationArgs activation;
    /// A routed product may bring this part of missed experts, which a later one reads, while it multiplies.
    CopiedPart fetched;
    MissedExperts missed;

    constexpr bool fetches() const { return fetched.bytes > 0; }
    /// In the shared kernels a row of blocks does that, before a row for each job.
    constexpr int32_t fetching_rows() const { return fetches() ? 1 : 0; }
    constexpr bool routed() const { return choices.used > 0; }
    constexpr int32_t jobs() const { return routed() ? most_rows * choices.taken() : 1; }
    constexpr int32_t rows_of_a_job() const { return routed() ? 1 : most_rows; }
    constexpr const char* name() const {
        if (ending == Ending::activate && activation.function != op::Activation::swiglu)
            return routed() ? "experts_activation" : "matvec_activation";
        if (routed()) return ending == Ending::store ? "experts_down" : "experts_swiglu";
        return ending == Ending::store ? "matvec" : ending == Ending::add ? "matvec_add" : "matvec_swiglu";
    }
};

// Weights.

struct EmbedArgs {
    Batch batch;
    PackedMatrix table;
    float* residual = nullptr;
    const int32_t* drafts = nullptr;
};

// GEMM.

/// Consecutive rows, after sorting, that are all multiplied by one expert.
struct ExpertBlock {
    int32_t expert = 0;
    int32_t first_row = 0;
    int32_t rows = 0;
};

/// Describes a grouped GEMM, whose weights are those of `experts` experts from `first_expert`. It skips the rows of
/// other experts.
struct Groups {
    const ExpertBlock* expert_blocks = nullptr;
    int32_t expert_block_count = 0;
    int32_t expert_block_rows = 0;  ///< the most rows in one
    int32_t first_expert = 0;
    int32_t experts = 0;
};

/// output[m][n] = input[m] . weights[n], all in bf16. `depth` is a multiple of 32, and `channels` of 16.
struct Gemm {
    const uint16_t* input = nullptr;
    const uint16_t* weights = nullptr;
    uint16_t* output = nullptr;
    int32_t rows = 0;
    int32_t channels = 0;
    int32_t depth = 0;
    int32_t output_stride = 0;

    constexpr double flops() const { return 2.0 * rows * channels * depth; }
};

// Experts.

/// op::Router, after its products.
struct RouteArgs {
    Batch batch;
    OutputRows logits;  ///< a row is the experts', and then the shared expert's gate if there is one
    int32_t experts = 0;
    int32_t used = 0;
    op::Scoring scoring = op::Scoring::softmax;
    bool renormalises = true;
    float scale = 1;
    const float* bias = nullptr;
    const float* selection_bias = nullptr;
    const float* expert_scales = nullptr;
    op::Choice* choices = nullptr;

    constexpr bool gates_shared() const { return logits.width > experts; }
    /// Renormalising cancels the softmax's denominator, unless the scores meet a bias first.
    constexpr bool needs_denominator() const {
        return scoring == op::Scoring::softmax && (selection_bias != nullptr || !renormalises);
    }
};

/// For the grouped GEMM: the pairs in the order of their experts. The shared expert's rows follow the most that those
/// can be.
struct SortedPairs {
    Batch batch;
    ChoiceRange choices;
    int32_t experts = 0;
    int32_t* places = nullptr;  ///< of each routed pair
    ExpertBlock* expert_blocks = nullptr;
    BatchCounts* counts = nullptr;  ///< gets their number as its rows
    int32_t expert_block_rows = 1;  ///< the most rows in an expert block

    constexpr int32_t most_routed() const { return batch.shape.rows * choices.used; }
    constexpr int32_t expert_block_count() const { return most_routed() / expert_block_rows + experts; }
};

/// op::Residual for y = the weighted sum of each row's pairs.
struct MixExperts {
    SortedPairs pairs;
    OutputRows outputs;  ///< in a small batch, row i is that of pair i
    // Optional, added to the outputs.
    const float* routed_bias = nullptr;  ///< [experts][width]
    const float* shared_bias = nullptr;
    ResidualArgs residual;
};

// Attention.

struct AttentionArgs {
    Batch batch;
    OutputRows input;
    InputRows output;
    const float* bias = nullptr;
    const float* sinks = nullptr;
    const float* frequencies = nullptr;
    RmsNorm query_norm;
    RmsNorm key_norm;
    op::Rope rope;
    std::byte* pages = nullptr;
    KvCache cache;
    // From `cache`, whose functions search a table that kernels do not have.
    KvTileLayout key_layout{};
    KvTileLayout value_layout{};
    int32_t key_rotation = 1;
    int32_t value_rotation = 1;
    int32_t heads = 0;
    int32_t group = 0;  ///< query heads for each KV head
    bool gated = false;
    float scale = 0;
    float soft_cap = 0;
    int32_t window = 0;
    bool sees_whole_span = false;
    op::Attention::Slots slots;
    bool stores = true;
    float value_epsilon = 0;

    /// Key tile t belongs to split t % splits.
    int32_t splits = 1;
    // Each is indexed by query_index.
    uint16_t* queries = nullptr;  ///< f16 [query][head_size], or on Vulkan [head_size / 16][query][16]
    float* partials = nullptr;    ///< [query][split][head_size], not yet divided by their weight
    float* weights = nullptr;     ///< [query][split][largest score in units of log 2, sum of powers]

    /// Of a row: the queries, and then any keys and values that are to be stored.
    constexpr int32_t prepared_heads() const { return heads + (stores ? 2 * cache.heads : 0); }
    /// The queries of one KV head and one span are consecutive, so they share tiles.
    constexpr int32_t query_index(int32_t kv_head, int32_t row) const {
        return (kv_head * batch.shape.rows + row) * group;
    }
    constexpr int32_t last_visible(const BatchSpan& span, int32_t token) const {
        return sees_whole_span ? span.past + span.rows - 1 : token;
    }
    /// Of one KV head, if the spans are alike.
    constexpr int32_t queries_in_span() const {
        return ceil_div(batch.shape.rows, std::max(batch.shape.spans, 1)) * group;
    }
    /// The most blocks that the batch's queries of one KV head can make.
    constexpr int32_t most_query_blocks(int32_t size) const {
        return (batch.shape.rows * group - batch.shape.spans) / size + batch.shape.spans;
    }
    constexpr int32_t first_visible(int32_t token) const {
        return window > 0 && token >= window ? token - window + 1 : 0;
    }
};

inline constexpr int32_t prefill_attention_queries = 64;

// Recurrent layers.

/// The chunked forms cut each span into chunks of so many tokens. The first one starts with padding, so that the last
/// one has all the rows that are held back.
inline constexpr int32_t chunk_tokens = 64;
static_assert(max_held_prompt_rows < chunk_tokens);

constexpr int32_t most_chunks_in(const BatchShape& shape) {
    return (shape.rows - 1) / chunk_tokens + shape.spans;
}

struct DeltaNetArgs {
    Batch batch;
    OutputRows input;
    InputRows output;
    int32_t key_heads = 0;
    int32_t value_heads = 0;
    int32_t key_repeats = 1;
    const float* conv = nullptr;
    const float* decay_rate = nullptr;
    const float* decay_bias = nullptr;
    RmsNorm norm;
    std::byte* states = nullptr;
    uint64_t slot_stride = 0;
    bool sigmoid_gate = false;
    bool replays = false;
    bool independent = false;  ///< see Launch

    // The chunked form's workspace, in 16-bit floats but for `decays`.
    uint16_t* heads = nullptr;   ///< [chunk][q, k and v heads][token][channel]; outputs replace the values
    uint16_t* mixers = nullptr;  ///< [chunk][value head][solver, reader][token][token]
    float* decays = nullptr;     ///< [chunk][value head][token]: log decay since the chunk's start

    constexpr int32_t conv_heads() const { return 2 * key_heads + value_heads; }
    constexpr int32_t most_chunks() const { return most_chunks_in(batch.shape); }
};

/// The most channels of a head that one block of Mamba-2's chunked form takes.
inline constexpr int32_t largest_mamba_slab = 80;

/// What the tokens of one chunk do to one head of Mamba-2.
struct alignas(16) MambaGates {
    float steps[chunk_tokens];
    float decays[chunk_tokens];   ///< as logarithms, since the chunk's start
    float weights[chunk_tokens];  ///< of u B^T in the state after the last kept token
    float whole_decay;            ///< up to that token
};

struct Mamba2Args {
    Batch batch;
    op::Mamba2 shape;  ///< for its sizes and its slot stride
    OutputRows input;
    const float* conv = nullptr;
    const float* conv_bias = nullptr;
    const float* decay_rate = nullptr;
    const float* step_bias = nullptr;
    const float* skip = nullptr;
    std::byte* states = nullptr;
    float* output = nullptr;
    bool replays = false;

    // The chunked form's workspace, in 16-bit floats but for `gates`. Each product finds its depth along a line.
    uint16_t* by_channel = nullptr;  ///< [chunk][channels of u and B][token], after the convolution
    uint16_t* by_token = nullptr;    ///< [chunk][B, C][group][token][128]
    uint16_t* starts = nullptr;      ///< [chunk][channel of u][128]: the state before the chunk
    MambaGates* gates = nullptr;     ///< [chunk][head]

    constexpr int32_t group_channels() const { return shape.groups * op::mamba_state_size; }
    constexpr int32_t conv_channels() const { return shape.inner() + 2 * group_channels(); }
    constexpr int32_t transposed_channels() const { return shape.inner() + group_channels(); }
    constexpr int32_t most_chunks() const { return most_chunks_in(batch.shape); }
    /// The channels of a block: a head, or an equal part of a large one.
    constexpr int32_t slab() const {
        int32_t channels = largest_mamba_slab;
        while (shape.head_size % channels != 0) channels -= 16;
        return channels;
    }
    constexpr double state_bytes() const {
        return 1.0 * sizeof(float) * shape.head_state_floats() * shape.heads * batch.shape.spans;
    }
};

// Sampling.

inline constexpr int32_t logit_run = 256;

struct SampleArgs {
    Batch batch;
    const float* logits = nullptr;
    int32_t vocabulary = 0;
    const SampleRequest* requests = nullptr;
    const LogitAdjustment* adjustments = nullptr;
    const uint32_t* masks = nullptr;
    int32_t* tokens = nullptr;
    float* adjusted = nullptr;  ///< [output][runs * logit_run]
    float* maxima = nullptr;    ///< [output][runs]; infinite if a logit was not usable

    constexpr int32_t runs() const { return ceil_div(vocabulary, logit_run); }
};

}  // namespace quern::gpu
