#pragma once

#include <functional>
#include <map>

#include "backends/gpu/kernels.h"

namespace quern::gpu {

/// Gives an address's place on the device, and null for an absent one.
using Resolver = std::function<std::byte*(Address)>;

/// The format of a small batch's input role.
inline InputRows small_batch_rows(std::byte* place, int32_t rows, int32_t width, bool in_panels) {
    InputRows result{reinterpret_cast<uint16_t*>(place), width, in_panels};
    if (place != nullptr && !in_panels) {
        result.runs = reinterpret_cast<QuantisedRun*>(place + InputRows::runs_at(rows, width));
    }
    return result;
}

/// Turns the operands of a segment's operations, taken in order, into what kernels take.
class OperandResolver {
    const Resolver& resolve_;

public:
    OperandResolver(const SegmentSpec& spec, const Resolver& resolve, bool is_small_batch, bool in_panels)
        : resolve_(resolve),
          batch{at<BatchCounts>(spec.tables.counts),
                at<BatchSpan>(spec.tables.spans),
                at<BatchRow>(spec.tables.rows),
                at<int32_t>(spec.tables.output_rows),
                at<int32_t>(spec.tables.page_tables),
                spec.tables.pages_per_slot,
                spec.shape},
          small_batch(is_small_batch),
          in_panels_(in_panels) {}

    template <class T>
    T* at(Address address) const {
        return reinterpret_cast<T*>(resolve_(address));
    }

    RmsNorm norm(const op::NormWeights& weights) const { return {at<float>(weights.weight), weights.epsilon}; }

    ResidualArgs residual(const op::Residual& ending) {
        const InputRows normed =
            ending.next_norm.weight ? produced(ending.normed) : InputRows{.width = ending.normed.width};
        return {at<float>(ending.stream), norm(ending.next_norm), normed, norm(ending.post_norm), ending.scale};
    }

    /// Activations of the output role.
    OutputRows output_rows(const Activations& activations) const {
        return {resolve_(activations.data), activations.width, OutputRows::stride_of(activations.width), small_batch};
    }

    /// Activations of the input role, which the operation reads.
    InputRows consumed(const Activations& activations) const {
        if (!small_batch) return {at<uint16_t>(activations.data), activations.width};
        InputRows rows = small_batch_rows(resolve_(activations.data), batch.shape.rows, activations.width, in_panels_);
        if (const auto found = half_done_.find(key_of(activations)); found != half_done_.end()) {
            rows.squares = at<float>(activations.data + InputRows::squares_at(batch.shape.rows, activations.width));
            rows.epsilon = found->second;
        }
        return rows;
    }

    /// Activations of the input role, which the operation writes.
    InputRows produced(const Activations& activations) {
        half_done_.erase(key_of(activations));
        return consumed(activations);
    }

    /// Until they are produced again, whatever consumes these activations finishes their norm: see InputRows.
    void leave_norm_half_done(const Activations& activations, float epsilon) {
        half_done_[key_of(activations)] = epsilon;
    }

    const Batch batch;
    const bool small_batch;

private:
    using Key = std::pair<Buffer, uint64_t>;

    static Key key_of(const Activations& activations) { return {activations.data.buffer, activations.data.offset}; }

    bool in_panels_;
    /// The epsilon of each half-done norm.
    std::map<Key, float> half_done_;
};

}  // namespace quern::gpu
