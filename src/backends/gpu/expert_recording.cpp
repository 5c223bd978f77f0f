#include "backends/gpu/expert_recording.h"

#include "backends/gpu/expert_cache_recording.h"
#include "backends/gpu/gemm_recording.h"
#include "backends/gpu/operand_resolver.h"

namespace quern::gpu {
namespace {

/// One launch takes the gate and up of every pair among `choices`, and one its down.
void record_pairs(Runtime& runtime, Recording& recording, const ExpertsArgs& op, const ChoiceRange& choices,
                  const CachedNetwork& cached, const Network& shared, float* outputs) {
    const Network& routed = cached.network;
    const int32_t pairs = op.batch.shape.rows * (choices.used + 1);
    const int32_t inner = routed.down.columns;
    const WeightKernels weights = runtime.weights();
    const InputRows hidden = small_batch_rows(recording.take<std::byte>(InputRows::squares_at(pairs, inner)), pairs,
                                              inner, weights.uses_panels());
    const auto* rows = reinterpret_cast<const int32_t*>(op.batch.counts);
    Matvec first{.ending = Matvec::Ending::activate,
                 .row_count = rows,
                 .most_rows = op.batch.shape.rows,
                 .input = op.input,
                 .count = static_cast<int32_t>(routed.gate_up.size()),
                 .next = hidden,
                 .choices = choices,
                 .activation = routed.activation,
                 .fetched = cached.unfetched,
                 .missed = cached.missed};
    std::ranges::copy(routed.gate_up, first.matrices);
    std::ranges::copy(shared.gate_up, first.matrices + 2);
    const Matvec second{.ending = Matvec::Ending::store,
                        .row_count = rows,
                        .most_rows = op.batch.shape.rows,
                        .input = hidden,
                        .matrices = {routed.down, {}, shared.down},
                        .count = 1,
                        .output = outputs,
                        .output_stride = op.input.width,
                        .choices = choices};
    for (const Matvec& product : {first, second}) recording.add(weights.matvec(product, runtime.traits()));
}

OutputRows record_small_batch(Runtime& runtime, Recording& recording, const ExpertsArgs& op) {
    auto [table, used, first, end] = op.choices;
    const int32_t width = op.input.width;
    const uint64_t pairs = uint64_t{1} * op.batch.shape.rows * (used + 1);
    auto* outputs = recording.take<float>(pairs * width);
    CachedNetwork routed{op.routed};
    if (op.cache.present()) {
        ExpertLookup lookup = op.cache.lookup;
        table = lookup.slot_choices = recording.take<op::Choice>(pairs);
        routed = record_caching(runtime, recording, op, lookup);
    }
    if (op.alike) {
        record_pairs(runtime, recording, op, {table, used, first, end}, routed, op.shared, outputs);
    } else {
        record_pairs(runtime, recording, op, {table, used, first, used}, routed, routed.network, outputs);
        record_pairs(runtime, recording, op, {table, used, used, end}, {op.shared}, op.shared, outputs);
    }
    return {reinterpret_cast<std::byte*>(outputs), width, width, true};
}

/// `routing` is the operation, if the network is its routed experts.
void record_network(Runtime& runtime, Recording& recording, const Batch& batch, const InputRows& input,
                    const Network& network, const OutputRows& output, const Groups& groups = {},
                    const ExpertsArgs* routing = nullptr) {
    const auto record = [&](GemmProduct product, size_t first_matrix) {
        if (routing != nullptr) product.chosen_experts = routing->chosen;
        if (routing != nullptr && streams_past_cache(*routing)) {
            product.fetch_experts = [&](size_t matrix, int32_t first, int32_t count) {
                return record_streaming(runtime, recording, *routing, first_matrix + matrix, first, count);
            };
        }
        runtime.record_gemm(recording, product);
    };
    const int32_t inner = network.down.columns;
    recording.borrowing([&] {
        const InputRows hidden{recording.take<uint16_t>(uint64_t{1} * batch.shape.rows * inner), inner};
        recording.borrowing([&] {
            record({batch, input, network.gate_up, {}, hidden, groups, false, network.activation}, 0);
        });
        record({batch, hidden, {network.down}, output, {}, groups}, network.gate_up.size());
    });
}

/// The pairs are sorted by expert, for grouped products. Their outputs take the place of their inputs.
OutputRows record_grouped(Runtime& runtime, Recording& recording, const ExpertsArgs& op, SortedPairs& pairs) {
    const int32_t width = op.input.width;
    const int32_t stride = OutputRows::stride_of(width);
    const uint64_t rows = op.batch.shape.rows;
    const OutputRows outputs{recording.take<std::byte>(2 * (rows + pairs.most_routed()) * stride), width, stride};
    if (op.choices.first == 0) {
        const bool on_device = !op.cache.present() && !op.routed.down.on_host &&
                               std::ranges::none_of(op.routed.gate_up, &PackedMatrix::on_host);
        pairs.expert_block_rows = runtime.expert_block_rows(pairs.most_routed(), op.count, on_device);
        pairs.places = recording.take<int32_t>(rows * (op.choices.used + 1));
        pairs.expert_blocks = recording.take<ExpertBlock>(pairs.most_routed() / least_gemm_rows + op.count);
        pairs.counts = recording.take<BatchCounts>(1);
        const InputRows spread{reinterpret_cast<uint16_t*>(outputs.values), width};
        recording.add(recording.kernels.sort_pairs(pairs));
        recording.add(recording.kernels.spread_rows(pairs, op.input, spread.values));
        Network routed = op.routed;
        Groups groups{pairs.expert_blocks, pairs.expert_block_count(), pairs.expert_block_rows, 0, op.count};
        if (op.cache.present() && !streams_past_cache(op)) {
            ExpertLookup lookup = op.cache.lookup;
            lookup.expert_blocks = pairs.expert_blocks;
            lookup.expert_block_count = pairs.expert_block_count();
            routed = record_caching(runtime, recording, op, lookup).network;
            groups.experts = lookup.slot_count;
        }
        record_network(runtime, recording, {.counts = pairs.counts, .shape = {RowKind::prompt, pairs.most_routed()}},
                       spread, routed, outputs, groups, &op);
    }
    if (op.choices.end > op.choices.used) {
        OutputRows last = outputs;
        if (last.values != nullptr) last.values += int64_t{2} * pairs.most_routed() * stride;
        record_network(runtime, recording, op.batch, op.input, op.shared, last);
    }
    return outputs;
}

}  // namespace

void record_experts(Runtime& runtime, Recording& recording, const ExpertsArgs& experts) {
    SortedPairs pairs{experts.batch, experts.choices, experts.count};
    const OutputRows outputs = runtime.is_small_batch(experts.batch.shape)
                                   ? record_small_batch(runtime, recording, experts)
                                   : record_grouped(runtime, recording, experts, pairs);
    recording.add(recording.kernels.mix_experts(
        {pairs, outputs, experts.routed.down_bias, experts.shared.down_bias, experts.residual}));
}

}  // namespace quern::gpu
