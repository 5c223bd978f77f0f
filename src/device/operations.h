#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <type_traits>

#include "device/attention_operations.h"
#include "device/draft_operations.h"
#include "device/kv_layout.h"
#include "device/memory.h"
#include "device/operation_parts.h"
#include "device/stream_operations.h"

/// The operations that models are written in, each with its contract. They act on every row of the current batch.
///
/// A plain Address holds row-major f32 unless stated. No operand overlaps another unless stated. An operation may
/// clobber the segment's workspace. N(x; w) = w x / sqrt(mean(x^2) + epsilon), and SiLU(x) = x sigmoid(x).
namespace quern::op {

/// residual[row] = table[row's token].
struct Embed {
    Matrix table;
    Address residual;  ///< [rows][table.columns]
    Address drafts;    ///< optional, int32_t[]: see BatchRow::token
};

/// A Residual alone, for y = addend, or zero if that is absent. The width is `residual.normed.width`.
struct Norm {
    Residual residual;
    Address addend;
};

/// A Residual for y = N(parts[0]; norms[0]) + N(parts[1]; norms[1]). Both parts then become zero, ready for the next
/// sums. The width is `residual.normed.width`.
struct AddNormedPair {
    Address parts[2];
    NormWeights norms[2];
    Residual residual;
};

inline constexpr int32_t max_parts = 8;

inline constexpr int32_t most_pushed_rows = 16;
inline constexpr int32_t most_pushed_width = 8192;

/// Lets the devices of an all-reduce hand each other their parts within the Reduce, which then waits for the others'.
/// Each device writes its part to its `targets`, and reads the others' from its `board`. All must run the same Reduces
/// on the same rows, at the same time.
///
/// A board has two places for each row of each device, which are used in turn: a device can be one Reduce ahead of
/// another, but not two. The last bit of every value is its flag, and changes with each use of its place. So each value
/// shows by itself that it has arrived, and nothing depends on the order in which writes cross the bus.
struct Push {
    Address board;  ///< of board_bytes, zero at first
    /// The other devices' boards, or else the one board that all share.
    Address targets[max_parts];
    int32_t target_count = 0;
    int32_t own_part = 0;
    Address turns;  ///< uint32_t[most_pushed_rows], zero at first: how often each row has been pushed
    /// A uint64_t that all share. It is set by a device that has polled for a part `most_polls` times in vain, and ends
    /// the others' waits too. The results mean nothing from then on.
    Address alarm;
    int32_t most_polls = 0;

    static constexpr int32_t place_words(int32_t width) { return (width + 511) / 512 * 512; }
    static constexpr uint64_t board_bytes(int32_t count, int32_t width) {
        return sizeof(uint32_t) * 2 * most_pushed_rows * count * place_words(width);
    }
};

/// The end of an all-reduce: y is the sum of the parts, taken in order and in f32, and spent = 0. Devices that give it
/// the same parts hold the same bits. A part may lie in an imported buffer. The width is `residual.normed.width`.
struct Reduce {
    /// A value's last bit as an f32 counts as zero, so that a Push changes no bit of the result.
    static constexpr uint32_t value_bits = ~1U;

    Address parts[max_parts];
    int32_t count = 0;
    Address spent;  ///< optional
    Residual residual;
    /// Whether the parts are activations of the output role. Devices on which those take two bytes for each value hold
    /// them as row-major bf16, and so can read each other's.
    bool packed = false;
    /// Optional, for plain parts of generated rows. Of `parts`, only this device's is then read.
    Push push;
};

/// x = residual += shift, if present; then, if there is a weight, output = N(x - mean(x); norm) + bias.
struct LayerNorm {
    Address residual;
    Address shift;  ///< [width]
    NormWeights norm;
    Address bias;        ///< [width]
    Activations output;  ///< input role; its width always counts
};

/// output = N(plain; norm), for each of `groups` equal parts of a row apart. A part has a multiple of 32 values.
struct GroupNorm {
    Address plain;
    int32_t groups = 0;
    NormWeights norm;    ///< [output.width]
    Activations output;  ///< input role
};

/// output = activation(input + bias) factors. For a gated activation, a row of `input` is g and then u.
struct Activate {
    Activations input;  ///< output role
    Address bias;       ///< optional, [input.width]
    Activation activation = Activation::none;
    Activations output;  ///< input role
    Address factors;     ///< optional, [rows][output.width]
};

inline constexpr int32_t max_joined_matrices = 4;

/// output = matrices[0] input, matrices[1] input, ... side by side. Types may differ. A bias is added by the operation
/// that reads the output.
struct Project {
    Activations input;  ///< input role
    Matrix matrices[max_joined_matrices];
    int32_t count = 0;
    Activations output;  ///< output role; its width is the sum of the matrices' rows
    /// Its errors weigh so much that it is never made in int8.
    bool sensitive = false;
};

/// The first half of an MLP: output = activation(gate input, up input). Only a gated activation has a gate. The
/// matrices have one shape, with a multiple of 32 rows; their types may differ.
struct GateUp {
    Activations input;  ///< input role
    Linear gate;
    Linear up;
    Activations output;  ///< input role
    Activation activation = Activation::swiglu;
};

/// y = linear input joins the residual stream.
struct ProjectAdd {
    Activations input;  ///< input role
    Linear linear;
    Residual residual;
    bool sensitive = false;  ///< as in Project
};

inline constexpr int32_t max_experts = 1024;
inline constexpr int32_t max_used_experts = 32;

struct Choice {
    int32_t expert = 0;
    float weight = 0;  ///< with 0, a device may skip the expert
};

enum class Scoring : int32_t {
    softmax,  ///< over all experts
    sigmoid,
};

/// Added to the sum that renormalises the chosen scores, since sigmoids can all be zero.
inline constexpr float least_score_sum = 1e-20F;

/// How a row x chooses its experts and weights them:
///
///   1. logits = linear x, one for each expert, and scores = scoring(logits).
///   2. It takes the `used` largest of scores + selection_bias, or of the logits if there is no such bias: the largest
///      first, and the earlier of equals.
///   3. A choice's weight is its score, divided by the sum of the chosen scores if it `renormalises`, and then
///      multiplied by `scale` and by its expert's own scale.
///   4. The shared expert's weight is sigmoid(shared_gate x), or 1 without that gate.
struct Router {
    Linear linear;
    int32_t used = 0;
    Scoring scoring = Scoring::softmax;
    Address selection_bias;  ///< optional, [experts]
    bool renormalises = true;
    float scale = 1;
    Address expert_scales;  ///< optional, [experts]
    Matrix shared_gate;     ///< optional, one row

    constexpr int32_t experts() const { return linear.matrix.rows; }
};

/// Each row's last choice is the shared expert, as number 0, whether or not the model has one.
struct Route {
    Activations input;  ///< input role
    Router router;
    Address choices;  ///< Choice[rows][router.used + 1]
};

/// An MLP: down activation(gate x, up x), as in GateUp. Its matrices and biases may hold several, one below the other.
struct FeedForward {
    Linear gate;
    Linear up;
    Linear down;
    Activation activation = Activation::swiglu;

    constexpr bool present() const { return static_cast<bool>(down.matrix.data); }
    constexpr int32_t inner() const { return down.matrix.columns; }
};

/// Slots in a GPU's own memory for the experts that some layers have used most recently. The layers' experts have one
/// count, shape and type. device/expert_cache.h has the policy, and makes the first state.
struct ExpertCache {
    /// A slot holds an expert's gate, up and down matrices and then its gate's and up's biases, as far as it has them.
    static constexpr int32_t part_count = 5;
    static constexpr int32_t most_slots = 4096;

    int32_t slots = 0;  ///< 0 for no cache, or else at least as many as a layer has experts
    int32_t layers = 0;
    int32_t layer = 0;  ///< which of them this operation is
    Address state;
    Address parts[part_count];  ///< each is that part of all the slots, one after the other
};

/// y = the sum of each choice's weight times its expert's output, in the order of the choices, joins the residual
/// stream. The routed experts or the shared one may be absent. The shared one has an inner width, an activation and
/// biases of its own. A shared expert that reads another input, or has its own norm, is a GateUp and a ProjectAdd.
struct Experts {
    Activations input;  ///< input role, as wide as y; it may be `residual.normed`
    Address choices;
    int32_t count = 0;
    int32_t used = 0;
    FeedForward routed;
    FeedForward shared;
    Residual residual;
    /// With a cache, the routed matrices lie in shared buffers. They keep the device's own layout, so they are not
    /// `on_host`. The results have the same bits as without one.
    ExpertCache cache;
    /// Optional, int32_t[count], written before the segment starts: 0 for the experts that no choice names, which a GPU
    /// then need not stream.
    Address chosen;

    constexpr bool routed_are_in_host_memory() const { return routed.down.matrix.on_host || cache.slots > 0; }
    constexpr int32_t first_choice() const { return routed.present() ? 0 : used; }
    constexpr int32_t end_choice() const { return shared.present() ? used + 1 : used; }
};

/// Gated DeltaNet with its convolution and gated norm. It advances the state of each span's slot.
///
/// A row of `input` is q and k (key_heads x 128 each), v and z (value_heads x 128 each), a and b (value_heads each).
/// Each channel of q, k and v becomes SiLU(sum over j of conv[channel][j] * its input at token t - 3 + j). Then, for
/// value head h, which uses key head h / key_repeats % key_heads:
///
///   k = k / sqrt(sum k^2 + 1e-6)      q = q / sqrt(sum q^2 + 1e-6) / sqrt(128)
///   decay = exp(decay_rate[h] softplus(a + decay_bias[h]))      u = sigmoid(b) (v - decay S^T k)
///   S = decay S + k u^T      output = N(S^T q; norm) SiLU(z), or sigmoid(z) for a `sigmoid_gate`
///
/// v is within f16's range. Every row has an output, but the state takes only a span's kept rows. A batch of generated
/// rows may lack the output: the operation then replays the kept rows, which leaves the same bits as if they alone had
/// run.
struct DeltaNet {
    Activations input;  ///< output role
    int32_t key_heads = 0;
    int32_t value_heads = 0;
    /// How many value heads in a row use one key head: 1, or value_heads / key_heads.
    int32_t key_repeats = 1;
    Address conv;        ///< [(2 key_heads + value_heads) x 128][4]
    Address decay_rate;  ///< [value_heads], negative
    Address decay_bias;  ///< [value_heads]
    NormWeights norm;    ///< [128]
    /// Slot s has DeltaHeadState[value_heads] at states + s * slot_stride.
    Address states;
    uint64_t slot_stride = 0;
    Activations output;  ///< optional; input role, value_heads * 128 wide
    bool sigmoid_gate = false;
};

inline constexpr int32_t mamba_state_size = 128;
inline constexpr int32_t largest_mamba_head = 128;

/// Mamba-2 with its convolution and its gate, but without the norm. It advances the state of each span's slot.
///
/// A row of `input` is z and u (heads x head_size each), B and C (groups x 128 each), and d (heads). Each channel of u,
/// B and C becomes SiLU(conv_bias + sum over j of conv[channel][j] * its input at token t - 3 + j). Then, for head h,
/// which uses group h / (heads / groups):
///
///   step = softplus(d + step_bias[h])      S = exp(decay_rate[h] step) S + step u B^T
///   output = (S C + skip[h] u) SiLU(z)
///
/// u, B, C, step B, step B.C and S are within f16's range. Rows are held back and replayed as in DeltaNet.
struct Mamba2 {
    Activations input;  ///< output role
    int32_t heads = 0;
    int32_t head_size = 0;  ///< a multiple of 16, up to largest_mamba_head
    int32_t groups = 0;
    Address conv;        ///< [heads x head_size + 2 groups x 128][4]
    Address conv_bias;   ///< one for each of those channels
    Address decay_rate;  ///< [heads], negative
    Address step_bias;   ///< [heads]
    Address skip;        ///< [heads]
    /// Slot s has its heads' states at states + s * slot_stride. A head's is S as [head_size][128], and then the last
    /// three inputs of its channels of u, B and C, as [3][head_channels], oldest first. Heads of a group each keep a
    /// copy of its inputs, so that no head waits for another.
    Address states;
    uint64_t slot_stride = 0;
    Address output;  ///< optional, [rows][heads x head_size]

    constexpr int32_t inner() const { return heads * head_size; }
    constexpr int32_t head_channels() const { return head_size + 2 * mamba_state_size; }
    constexpr int32_t head_state_floats() const { return head_size * mamba_state_size + 3 * head_channels(); }
    /// In floats. Whole units of address_alignment let any head be a layer's first.
    constexpr int32_t head_state_stride() const { return (head_state_floats() + 63) / 64 * 64; }
    /// The row of `conv` for one of a head's channels. In the input, that channel lies inner() further.
    constexpr int32_t conv_channel(int32_t head, int32_t channel) const {
        if (channel < head_size) return head * head_size + channel;
        const int32_t of_b_and_c = channel - head_size;
        const int32_t group = of_b_and_c / mamba_state_size * groups + head / (heads / groups);
        return inner() + group * mamba_state_size + of_b_and_c % mamba_state_size;
    }
    constexpr int32_t step_column(int32_t head) const { return 2 * (inner() + groups * mamba_state_size) + head; }
};

/// For output i: hidden[i] = N(residual[output_rows[i]]; norm), and logits[i] = matrix hidden[i]. A norm without a
/// weight is left out. Only segments whose shape has outputs hold this and Sample.
struct Head {
    Address residual;
    NormWeights norm;
    Matrix matrix;
    Address hidden;  ///< [outputs][matrix.columns]
    Address logits;  ///< optional, [outputs][matrix.rows]
};

/// logits = cap tanh(scale logits / cap), in place. Like Head, it acts on the outputs.
struct SoftCap {
    Address logits;  ///< [outputs][vocabulary]
    int32_t vocabulary = 0;
    float cap = 0;
    float scale = 1;
};

/// tokens[i] = a token sampled from logits[i] as requests[i] says (see SampleRequest). The logits stay as they are.
struct Sample {
    Address logits;  ///< [outputs][vocabulary]
    int32_t vocabulary = 0;
    Address requests;     ///< SampleRequest[outputs]
    Address adjustments;  ///< LogitAdjustment[]
    Address masks;        ///< uint32_t[][ceil(vocabulary / 32)]; bit t % 32 of word t / 32 allows token t
    Address tokens;       ///< int32_t[outputs]
};

/// The input of an MTP layer: output = N(embedded[row]; embedded_norm), N(N(h; final_norm); hidden_norm) side by side.
/// h is the residual of the token before: the row above, or for a span's first row what its slot carries, or zero at
/// the start of a sequence. A norm without a weight is left out.
struct JoinHidden {
    Address embedded;
    NormWeights embedded_norm;
    Address residual;
    Address carried;  ///< slot s has a row at carried + s * slot_stride
    uint64_t slot_stride = 0;
    NormWeights final_norm;
    NormWeights hidden_norm;
    Activations output;  ///< input role, twice as wide as a row
};

/// Each span's slot carries the residual of the span's last kept row, if there is one.
struct Carry {
    Address residual;
    int32_t width = 0;
    Address carried;
    uint64_t slot_stride = 0;
};

/// plain = 0.
struct Clear {
    Address plain;
    int32_t width = 0;
};

/// Some neighbouring columns of plain rows.
struct Columns {
    Address plain;  ///< [rows][row_width]
    int32_t row_width = 0;
    int32_t first = 0;
};

/// to = clamp(from, least, most), for `count` columns. The two may be the same.
struct CopyColumns {
    Columns from;
    Columns to;
    int32_t count = 0;
    float least = std::numeric_limits<float>::lowest();
    float most = std::numeric_limits<float>::max();
};

/// Converts plain f32 rows into activations.
struct Pack {
    Address plain;
    ActivationRole role = ActivationRole::input;
    Activations packed;
};

/// Converts activations into plain f32 rows.
struct Unpack {
    Activations packed;
    ActivationRole role = ActivationRole::input;
    Address plain;
};

}  // namespace quern::op

namespace quern {

/// One of several plain structs, as plain bytes: it crosses the plug-in boundary, which std::variant may not.
template <class... Kinds>
class OneOf {
public:
    template <class... Others>
    using With = OneOf<Kinds..., Others...>;

    template <class Kind>
    requires(std::is_same_v<Kind, Kinds> || ...)
        // NOLINTNEXTLINE(google-explicit-constructor): a list of operations reads best without a wrapper around each.
        OneOf(const Kind& value) {
        static_cast<void>(((std::is_same_v<Kind, Kinds> || (++index_, false)) || ...));
        new (bytes_) Kind(value);
    }

    /// Calls `visitor` with the value, as the type that it was made from, and returns what that returns.
    template <class Visitor>
    auto visit(Visitor&& visitor) const {
        return visit_among<Kinds...>(index_, visitor);
    }

private:
    template <class First, class... Later>
    auto visit_among(uint32_t index, auto& visitor) const {
        if constexpr (sizeof...(Later) > 0) {
            if (index > 0) return visit_among<Later...>(index - 1, visitor);
        }
        return visitor(*std::launder(reinterpret_cast<const First*>(bytes_)));
    }

    uint32_t index_ = 0;
    alignas(Kinds...) std::byte bytes_[std::max({sizeof(Kinds)...})];
};

/// The operations that are one pass over the batch's rows, with no matrix and no workspace. Each back end, and the
/// doctor, takes them all in one file, which does not compile until it has every one.
using RowOperation = OneOf<op::Norm, op::Reduce, op::LayerNorm, op::Activate, op::JoinHidden, op::Carry, op::Clear,
                           op::CopyColumns, op::AddNormedPair, op::Pack, op::Unpack, op::GroupNorm, op::SoftCap>;

/// The same goes for these, which only drafters use.
using DraftOperation = OneOf<op::ConvolveInput, op::ConvolveAdd, op::SelectPath, op::SpreadLogits>;

/// And for these, on several residual streams.
using StreamOperation = OneOf<op::NormStreams, op::GateStreams, op::MixStreams, op::AddNgrams>;

using Operation = RowOperation::With<op::Embed, op::Project, op::GateUp, op::ProjectAdd, op::Attention, op::DeltaNet,
                                     op::Mamba2, op::Head, op::Sample, op::Route, op::Experts, op::ConvolveInput,
                                     op::ConvolveAdd, op::SelectPath, op::SpreadLogits, op::SelectBlocks,
                                     op::NormStreams, op::GateStreams, op::MixStreams, op::AddNgrams>;

static_assert(std::is_trivially_copyable_v<Operation>);

}  // namespace quern
