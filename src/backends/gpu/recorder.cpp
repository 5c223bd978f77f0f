#include "backends/gpu/recorder.h"

#include <utility>

#include "backends/gpu/draft_recording.h"
#include "backends/gpu/expert_cache_recording.h"
#include "backends/gpu/row_args.h"
#include "backends/gpu/selection_args.h"
#include "backends/gpu/stream_args.h"
#include "device/kv_tile.h"

namespace quern::gpu {
namespace {

/// Splitting the context in prefill costs a pass over the partial results, so the splits are limited.
constexpr int32_t most_prefill_splits = 16;

class Recorder : OperandResolver {
public:
    Recorder(Runtime& runtime, const SegmentSpec& spec, const Resolver& resolve, const tables::Tables* tables,
             uint64_t slot_bytes)
        : OperandResolver(spec, resolve, runtime.is_small_batch(spec.shape), runtime.weights().uses_panels()),
          recording(runtime.kernels(), resolve(spec.workspace), fetch_slots_for(spec.shape.rows), slot_bytes),
          tables_(tables),
          runtime_(runtime),
          traits_(runtime.traits()),
          weights_(runtime.weights()),
          rows_(spec.shape.rows) {
        recording.allows_lossy_products = spec.allows_lossy_products;
    }

    void add(const RowOperation& operation) {
        operation.visit([&](const auto& op) { recording.add(recording.kernels.row_kernel(args_of(op, *this))); });
    }

    void add(const op::Embed& op) {
        recording.add(weights_.embed({batch, packed(op.table), at<float>(op.residual), at<int32_t>(op.drafts)}));
    }

    void add(const DraftOperation& op) { record_draft_operation(op, *this, weights_, tables_, recording); }

    void add(const op::Project& op) {
        std::vector<PackedMatrix> matrices(op.count);
        std::transform(op.matrices, op.matrices + op.count, matrices.begin(),
                       [&](auto& matrix) { return packed(matrix); });
        project(op.input, {.matrices = matrices, .output = output_rows(op.output), .sensitive = op.sensitive});
    }

    void add(const op::Route& op) {
        const op::Router& router = op.router;
        std::vector matrices{packed(router.linear.matrix)};
        if (router.shared_gate.data) matrices.push_back(packed(router.shared_gate));
        const OutputRows logits = take_sums(router.experts() + (router.shared_gate.data ? 1 : 0));
        project(op.input, {.matrices = matrices, .output = logits, .routes = true});
        recording.add(
            recording.kernels.route({batch, logits, router.experts(), router.used, router.scoring, router.renormalises,
                                     router.scale, at<float>(router.linear.bias), at<float>(router.selection_bias),
                                     at<float>(router.expert_scales), at<op::Choice>(op.choices)}));
    }

    void add(const op::Experts& op) {
        const Network routed = op.routed.present() ? network(op.routed, op.count) : network(op.shared, 1);
        const auto has_inner_bias = [](const op::FeedForward& mlp) { return mlp.gate.bias || mlp.up.bias; };
        const bool has_both = op.routed.present() && op.shared.present();
        const bool alike = op.routed.inner() == op.shared.inner() && op.routed.activation == op.shared.activation &&
                           !has_inner_bias(op.routed) && !has_inner_bias(op.shared);
        record_experts(runtime_, recording,
                       {.batch = batch,
                        .input = consumed(op.input),
                        .choices = {at<op::Choice>(op.choices), op.used, op.first_choice(), op.end_choice()},
                        .count = op.count,
                        .routed = routed,
                        .shared = has_both ? network(op.shared, 1) : routed,
                        .alike = alike || !has_both,
                        .residual = residual(op.residual),
                        .cache = cache_args(op, *this),
                        .chosen = at<int32_t>(op.chosen)});
    }

    void add(const op::GateUp& op) {
        const Network half = network({op.gate, op.up, {}, op.activation}, 1);
        if (!small_batch) {
            return runtime_.record_gemm(
                recording,
                {batch, consumed(op.input), half.gate_up, {}, produced(op.output), {}, false, half.activation});
        }
        Matvec product = gemv_of(Matvec::Ending::activate, consumed(op.input), half.gate_up);
        product.next = produced(op.output);
        product.activation = half.activation;
        recording.add(weights_.matvec(product, traits_));
    }

    void add(const op::ProjectAdd& op) {
        const PackedMatrix matrix = packed(op.linear.matrix);
        const op::NormWeights& next_norm = op.residual.next_norm;
        // A GEMV can add to the residual and start the next norm itself. Anything more needs a second launch.
        if (!small_batch || !op.residual.only_adds() || op.linear.bias) {
            AddAndNormArgs ending{batch, take_sums(matrix.rows), at<float>(op.linear.bias)};
            project(
                op.input,
                {.matrices = {matrix}, .output = ending.addend, .may_leave_parts = true, .sensitive = op.sensitive});
            if (const auto parts = std::exchange(recording.left_parts, std::nullopt)) {
                ending.addend.values = reinterpret_cast<std::byte*>(parts->sums);
                ending.parts = parts->splits;
            }
            ending.residual = residual(op.residual);
            return recording.add(recording.kernels.row_kernel(ending));
        }
        Matvec product = gemv_of(Matvec::Ending::add, consumed(op.input), {matrix});
        product.output = at<float>(op.residual.stream);
        product.output_stride = matrix.rows;
        if (next_norm.weight) {
            leave_norm_half_done(op.residual.normed, next_norm.epsilon);
            product.next_weight = at<float>(next_norm.weight);
            product.next = consumed(op.residual.normed);
        }
        recording.add(weights_.matvec(product, traits_));
    }

    void add(const op::Attention& op) {
        const KvCache& cache = op.cache;
        require_kv_types(cache);
        AttentionArgs attention{.batch = batch,
                                .input = output_rows(op.input),
                                .output = produced(op.output),
                                .bias = at<float>(op.bias),
                                .sinks = at<float>(op.sinks),
                                .frequencies = at<float>(op.rope.frequencies),
                                .query_norm = norm(op.query_norm),
                                .key_norm = norm(op.key_norm),
                                .rope = op.rope,
                                .pages = at<std::byte>(cache.pages),
                                .cache = cache,
                                .key_layout = kv_tile_layout(cache.key_type, cache.head_size),
                                .value_layout = kv_tile_layout(cache.value_type, cache.head_size),
                                .key_rotation = cache.key_rotation(),
                                .value_rotation = cache.value_rotation(),
                                .heads = op.heads,
                                .group = op.heads / cache.heads,
                                .gated = op.gated,
                                .scale = op.scale,
                                .soft_cap = op.soft_cap,
                                .window = op.window,
                                .sees_whole_span = op.sees_whole_span,
                                .slots = op.slots(),
                                .stores = op.stores(),
                                .value_epsilon = op.value_epsilon};
        if (cache.page_tables) attention.batch.page_tables = at<int32_t>(cache.page_tables);
        if (op.heads == 0) return recording.add(recording.kernels.prepare_attention(attention));
        const uint64_t queries = uint64_t{1} * rows_ * op.heads;
        uint64_t partials = 0;
        if (small_batch) {
            attention.splits = std::max(1, traits_.attention_blocks * traits_.multiprocessors / cache.heads);
            partials = queries * attention.splits;
        } else {
            // The workspace must not shrink as the rows grow, though the number of splits does, so it takes this bound.
            const uint64_t filling = uint64_t{4} * traits_.multiprocessors * runtime_.prefill_queries(cache);
            // Counting whole blocks keeps a few from being left over for another round.
            const uint64_t padded =
                uint64_t{1} * cache.heads * round_up(rows_ * attention.group, 2 * prefill_attention_queries);
            attention.splits = static_cast<int32_t>(std::clamp<uint64_t>(filling / padded, 1, most_prefill_splits));
            partials = std::max(queries, std::min(filling, queries * most_prefill_splits));
        }
        const SelectionRows selection{at<int32_t>(op.selection.blocks), op.selection.count};
        if (selection.count > 0) attention.splits = std::min(attention.splits, op.selection.most_splits());
        // A kernel may read the whole of the last block, which on Vulkan has up to 96 queries.
        attention.queries = recording.take<uint16_t>((queries + 2 * prefill_attention_queries) * cache.head_size);
        attention.partials = recording.take<float>(partials * cache.head_size);
        attention.weights = recording.take<float>(partials * 2);
        recording.add(recording.kernels.prepare_attention(attention));
        recording.add(selection.count > 0 ? recording.kernels.attend_selected(attention, selection, traits_)
                                          : runtime_.attend(through_copy(attention, op.f16_copy)));
        recording.add(recording.kernels.finish_attention(attention));
    }

    void add(const op::SelectBlocks& op) {
        using enum SelectBlocksArgs::Stage;
        SelectBlocksArgs args{.batch = batch,
                              .input = output_rows(op.input),
                              .query_norm = norm(op.query_norm),
                              .key_norm = norm(op.key_norm),
                              .rope = op.rope,
                              .frequencies = at<float>(op.rope.frequencies),
                              .pages = at<uint16_t>(op.pages),
                              .rings = at<std::byte>(op.ring.states),
                              .slot_stride = op.ring.slot_stride,
                              .scores = at<float>(op.scores),
                              .selection = {at<int32_t>(op.selection.blocks), op.selection.count}};
        if (op.page_tables) args.batch.page_tables = at<int32_t>(op.page_tables);
        args.queries = recording.take<float>(uint64_t{1} * round_up(rows_, args.rows_together) * args.query_floats);
        const auto add_stages = [&](std::initializer_list<SelectBlocksArgs::Stage> stages) {
            for (const auto stage : stages) {
                args.stage = stage;
                recording.add(recording.kernels.select_blocks(args));
            }
        };
        add_stages({prepare, keep});
        for (; args.first_row < rows_ && op.selection.count > 0; args.first_row += op.scored_rows)
            add_stages({score, choose});
    }

    void add(const OneOf<op::NormStreams, op::GateStreams, op::MixStreams>& operation) {
        operation.visit([&](const auto& op) { recording.add(recording.kernels.stream_kernel(args_of(op, *this))); });
    }

    void add(const op::AddNgrams& op) {
        using Stage = AddNgramsArgs::Stage;
        AddNgramsArgs args = args_of(op, *this);
        args.gates = recording.take<float>(uint64_t{2} * rows_ * op::max_streams);
        for (const Stage stage : {Stage::gate, Stage::add, Stage::keep}) {
            args.stage = stage;
            recording.add(recording.kernels.stream_kernel(args));
        }
    }

    void add(const op::DeltaNet& op) {
        DeltaNetArgs delta_net{.batch = batch,
                               .input = output_rows(op.input),
                               .output = produced(op.output),
                               .key_heads = op.key_heads,
                               .value_heads = op.value_heads,
                               .key_repeats = op.key_repeats,
                               .conv = at<float>(op.conv),
                               .decay_rate = at<float>(op.decay_rate),
                               .decay_bias = at<float>(op.decay_bias),
                               .norm = norm(op.norm),
                               .states = at<std::byte>(op.states),
                               .slot_stride = op.slot_stride,
                               .sigmoid_gate = op.sigmoid_gate,
                               .replays = !op.output.data};
        // Consecutive replays belong to different layers, so they need not wait for each other.
        delta_net.independent = delta_net.replays && last_replay_ == recording.launches.size();
        if (delta_net.replays) last_replay_ = recording.launches.size() + 1;
        if (small_batch || traits_.unit_for(KernelFamily::delta_net) == MatrixUnit::none) {
            return recording.add(recording.kernels.delta_recurrence(delta_net, traits_));
        }
        const uint64_t tokens = uint64_t{chunk_tokens} * delta_net.most_chunks();
        delta_net.heads = recording.take<uint16_t>(tokens * delta_net.conv_heads() * delta_head_size);
        delta_net.mixers = recording.take<uint16_t>(tokens * op.value_heads * 2 * chunk_tokens);
        delta_net.decays = recording.take<float>(tokens * op.value_heads);
        recording.add(recording.kernels.delta_convolve(delta_net));
        recording.add(recording.kernels.delta_solve(delta_net, traits_));
        recording.add(recording.kernels.delta_scan(delta_net, traits_));
        recording.add(recording.kernels.delta_gate(delta_net));
    }

    void add(const op::Mamba2& op) {
        Mamba2Args mamba{.batch = batch,
                         .shape = op,
                         .input = output_rows(op.input),
                         .conv = at<float>(op.conv),
                         .conv_bias = at<float>(op.conv_bias),
                         .decay_rate = at<float>(op.decay_rate),
                         .step_bias = at<float>(op.step_bias),
                         .skip = at<float>(op.skip),
                         .states = at<std::byte>(op.states),
                         .output = at<float>(op.output),
                         .replays = !op.output};
        if (small_batch || traits_.unit_for(KernelFamily::delta_net) == MatrixUnit::none)
            return recording.add(recording.kernels.mamba2_recurrence(mamba));
        const uint64_t chunks = mamba.most_chunks();
        mamba.by_channel = recording.take<uint16_t>(chunks * chunk_tokens * mamba.transposed_channels());
        mamba.by_token = recording.take<uint16_t>(chunks * chunk_tokens * 2 * mamba.group_channels());
        mamba.starts = recording.take<uint16_t>(chunks * op.inner() * op::mamba_state_size);
        mamba.gates = recording.take<MambaGates>(chunks * op.heads);
        recording.add(recording.kernels.mamba2_convolve(mamba));
        recording.add(recording.kernels.mamba2_scan(mamba, traits_));
        recording.add(recording.kernels.mamba2_outputs(mamba, traits_));
    }

    void add(const op::Head& op) {
        const int32_t outputs = batch.shape.outputs;
        const int32_t width = op.matrix.columns;
        const InputRows hidden = small_batch_rows(recording.take<std::byte>(InputRows::squares_at(outputs, width)),
                                                  outputs, width, weights_.uses_panels());
        recording.add(
            recording.kernels.head_norm(batch, at<float>(op.residual), norm(op.norm), at<float>(op.hidden), hidden));
        if (!op.logits) return;
        Matvec product = gemv_of(Matvec::Ending::store, hidden, {packed(op.matrix)});
        product.row_count = count_at(offsetof(BatchCounts, outputs));
        product.most_rows = outputs;
        product.output = at<float>(op.logits);
        product.output_stride = op.matrix.rows;
        for (Launch launch : weights_.matvec(product, traits_)) {
            launch.name = "matvec_head";
            recording.add(launch);
        }
    }

    void add(const op::Sample& op) {
        SampleArgs sample{batch,
                          at<float>(op.logits),
                          op.vocabulary,
                          at<SampleRequest>(op.requests),
                          at<LogitAdjustment>(op.adjustments),
                          at<uint32_t>(op.masks),
                          at<int32_t>(op.tokens)};
        const uint64_t runs = uint64_t{1} * batch.shape.outputs * sample.runs();
        sample.adjusted = recording.take<float>(runs * logit_run);
        sample.maxima = recording.take<float>(runs);
        recording.add(recording.kernels.adjust_logits(sample));
        recording.add(recording.kernels.sample_tokens(sample));
    }

    Recording recording;

private:
    const int32_t* count_at(size_t offset) const {
        return batch.counts == nullptr ? nullptr
                                       : reinterpret_cast<const int32_t*>(batch.counts) + offset / sizeof(int32_t);
    }

    /// Where the copy pays, records its filling, and returns arguments that read it in place of the cache.
    AttentionArgs through_copy(AttentionArgs attention, const op::KvCopy& copy) {
        // The plain level is the last resort after a fault, which may have been the copy's.
        const bool plain = traits_.options[KernelFamily::attention].level == KernelLevel::plain;
        const int32_t least_queries = std::min(copy.least_queries, traits_.least_kv_copy_queries);
        if (!copy.pages || small_batch || plain || attention.queries_in_span() < least_queries) return attention;
        recording.add(recording.kernels.copy_kv(attention, at<std::byte>(copy.pages), traits_));
        attention.pages = at<std::byte>(copy.pages);
        attention.cache = op::KvCopy::shape_for(attention.cache);
        attention.key_layout = attention.value_layout = kv_tile_layout(TensorType::f16, attention.cache.head_size);
        return attention;
    }

    PackedMatrix packed(const Matrix& matrix) const {
        return {at<std::byte>(matrix.data), matrix.type, matrix.rows, matrix.columns, tables_, matrix.on_host};
    }

    /// The first expert of a stack of `count`, whose matrices lie one below the other.
    Network network(const op::FeedForward& stack, int32_t count) const {
        const auto first_of = [&](const op::Linear& linear) {
            PackedMatrix matrix = packed(linear.matrix);
            matrix.rows /= count;
            return matrix;
        };
        Network first{{}, {stack.activation}, first_of(stack.down), at<float>(stack.down.bias)};
        for (const op::Linear* linear : {&stack.gate, &stack.up}) {
            if (linear == &stack.gate && !is_gated(stack.activation)) continue;
            first.activation.biases[first.gate_up.size()] = at<float>(linear->bias);
            first.gate_up.push_back(first_of(*linear));
        }
        return first;
    }

    /// Room in the workspace for a product's output.
    OutputRows take_sums(int32_t width) {
        const uint64_t bytes = activation_bytes(rows_, small_batch, ActivationRole::output, width);
        return {recording.take<std::byte>(bytes), width, OutputRows::stride_of(width), small_batch};
    }

    /// As a GEMV in a small batch. `wanted` lacks its batch and input.
    void project(const Activations& input, GemmProduct wanted) {
        wanted.batch = batch;
        wanted.input = consumed(input);
        if (!small_batch) return runtime_.record_gemm(recording, wanted);
        Matvec product = gemv_of(Matvec::Ending::store, wanted.input, wanted.matrices);
        product.output = reinterpret_cast<float*>(wanted.output.values);
        product.output_stride = wanted.output.stride;
        recording.add(weights_.matvec(product, traits_));
    }

    Matvec gemv_of(Matvec::Ending ending, const InputRows& input, const std::vector<PackedMatrix>& matrices) const {
        Matvec product{
            .ending = ending, .row_count = count_at(offsetof(BatchCounts, rows)), .most_rows = rows_, .input = input};
        for (const PackedMatrix& matrix : matrices) product.matrices[product.count++] = matrix;
        return product;
    }

    const tables::Tables* tables_;
    Runtime& runtime_;
    DeviceTraits traits_;
    WeightKernels weights_;
    int32_t rows_;
    /// The number of launches up to and with the last replay of DeltaNet.
    size_t last_replay_ = SIZE_MAX;
};

}  // namespace

Recording record_segment(Runtime& runtime, const SegmentSpec& spec, const Resolver& resolve,
                         const tables::Tables* tables) {
    const auto record = [&](uint64_t slot_bytes) {
        Recorder recorder(runtime, spec, resolve, tables, slot_bytes);
        for (const Operation& operation : std::span(spec.operations, spec.operation_count)) {
            recorder.recording.start_operation();
            operation.visit([&](const auto& typed) { recorder.add(typed); });
        }
        return std::move(recorder.recording);
    };
    Recording first = record(0);
    uint64_t largest = 0;
    for (const Fetch& fetch : first.fetches) largest = std::max(largest, fetch.bytes);
    return largest == 0 ? std::move(first) : record(largest);
}

uint64_t activation_bytes(int32_t rows, bool small_batch, ActivationRole role, int32_t width) {
    if (role == ActivationRole::output) return uint64_t{small_batch ? 4U : 2U} * rows * OutputRows::stride_of(width);
    if (!small_batch) return uint64_t{2} * rows * width;
    return InputRows::squares_at(rows, width) + sizeof(float) * rows * ceil_div(width, tile_rows);
}

}  // namespace quern::gpu
