#include "backends/gpu/expert_recording.h"

namespace quern::gpu {
namespace {

/// One launch takes every pair's gate and up, and one its down.
OutputRows record_narrow(Runtime& runtime, Recording& recording, const Experts& op) {
    const int32_t pairs = op.batch.shape.rows * (op.choices.used + 1);
    const int32_t inner = op.routed[0].rows;
    const int32_t width = op.input.width;
    const WeightKernels weights = runtime.weights();
    const InputRows hidden =
        narrow_rows(recording.take<std::byte>(InputRows::squares_at(pairs, inner)), pairs, inner, weights);
    auto* outputs = recording.take<float>(uint64_t{1} * pairs * width);
    const auto* rows = reinterpret_cast<const int32_t*>(op.batch.counts);
    const Matvec first{.ending = Matvec::Ending::swiglu,
                       .row_count = rows,
                       .most_rows = op.batch.shape.rows,
                       .input = op.input,
                       .matrices = {op.routed[0], op.routed[1], op.shared[0], op.shared[1]},
                       .count = 2,
                       .next = hidden,
                       .choices = op.choices};
    const Matvec second{.ending = Matvec::Ending::store,
                        .row_count = rows,
                        .most_rows = op.batch.shape.rows,
                        .input = hidden,
                        .matrices = {op.routed[2], {}, op.shared[2]},
                        .count = 1,
                        .output = outputs,
                        .output_stride = width,
                        .choices = op.choices};
    for (const Matvec& product : {first, second}) recording.add(weights.matvec(product, runtime.traits()));
    return {reinterpret_cast<std::byte*>(outputs), width, width, true};
}

void record_network(Runtime& runtime, Recording& recording, const Batch& batch, const InputRows& input,
                    const PackedMatrix (&matrices)[3], const OutputRows& output, const Groups& groups = {}) {
    const int32_t inner = matrices[0].rows;
    recording.borrowing([&] {
        const InputRows hidden{recording.take<uint16_t>(uint64_t{1} * batch.shape.rows * inner), inner};
        recording.borrowing([&] {
            runtime.record_product(recording, {batch, input, {matrices[0], matrices[1]}, {}, hidden, groups});
        });
        runtime.record_product(recording, {batch, hidden, {matrices[2]}, output, {}, groups});
    });
}

/// The pairs are sorted by expert, for grouped products. Their outputs take the place of their inputs.
OutputRows record_wide(Runtime& runtime, Recording& recording, const Experts& op, SortedPairs& pairs) {
    const int32_t width = op.input.width;
    const int32_t stride = OutputRows::stride_of(width);
    const uint64_t rows = op.batch.shape.rows;
    const OutputRows outputs{recording.take<std::byte>(2 * (rows + pairs.most_routed()) * stride), width, stride};
    if (op.choices.first == 0) {
        pairs.places = recording.take<int32_t>(rows * (op.choices.used + 1));
        pairs.pieces = recording.take<RowPiece>(pairs.piece_count());
        pairs.counts = recording.take<BatchCounts>(1);
        const InputRows spread{reinterpret_cast<uint16_t*>(outputs.values), width};
        recording.add(sort_pairs(pairs));
        recording.add(spread_rows(pairs, op.input, spread.values));
        record_network(runtime, recording, {.counts = pairs.counts, .shape = {RowKind::prompt, pairs.most_routed()}},
                       spread, op.routed, outputs, {pairs.pieces, pairs.piece_count(), 0, op.count});
    }
    if (op.choices.end > op.choices.used) {
        OutputRows last = outputs;
        if (last.values != nullptr) last.values += int64_t{2} * pairs.most_routed() * stride;
        record_network(runtime, recording, op.batch, op.input, op.shared, last);
    }
    return outputs;
}

}  // namespace

InputRows narrow_rows(std::byte* place, int32_t rows, int32_t width, const WeightKernels& weights) {
    InputRows result{reinterpret_cast<uint16_t*>(place), width, weights.uses_panels()};
    if (place != nullptr && !weights.uses_panels()) {
        result.runs = reinterpret_cast<QuantisedRun*>(place + InputRows::runs_at(rows, width));
    }
    return result;
}

void record_experts(Runtime& runtime, Recording& recording, const Experts& experts) {
    SortedPairs pairs{experts.batch, experts.choices, experts.count};
    const OutputRows outputs = is_narrow(experts.batch.shape) ? record_narrow(runtime, recording, experts)
                                                              : record_wide(runtime, recording, experts, pairs);
    recording.add(mix_experts(pairs, outputs, experts.residual, experts.norm, experts.normed));
}

}  // namespace quern::gpu
