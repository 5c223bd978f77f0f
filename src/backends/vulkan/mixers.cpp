// The launches of attention and DeltaNet.

#include "backends/gpu/selection_args.h"
#include "backends/vulkan/queue.h"

namespace quern::gpu {
namespace {

/// Those of attention.glsl, and then the shader's.
std::vector<int32_t> constants_of(const AttentionArgs& attention, std::initializer_list<int32_t> further) {
    const KvCache& cache = attention.cache;
    std::vector<int32_t> all{cache.head_size,
                             cache.heads,
                             attention.group,
                             static_cast<int32_t>(cache.key_type),
                             static_cast<int32_t>(cache.value_type),
                             attention.window,
                             attention.sees_whole_span,
                             attention.input.small_batch};
    all.insert(all.end(), further);
    return all;
}

template <class... Addresses>
Launch launch_heads(const char* name, const AttentionArgs& attention, bool finishes, int32_t heads,
                    Addresses... addresses) {
    const Batch& batch = attention.batch;
    const op::Rope& rope = attention.rope;
    return launch(
        name,
        {Shader::attention_heads, attention.cache.head_size > 256 ? 64 : 32,
         constants_of(
             attention,
             {finishes, attention.gated, attention.input.stride, attention.key_rotation, attention.value_rotation,
              rope.channels / 2, rope.adjacent_pairs, rope.sections[0], rope.sections[1], rope.sections[2],
              bits_of(attention.query_norm.epsilon), bits_of(attention.key_norm.epsilon), attention.sinks != nullptr,
              attention.slots.query_step, attention.slots.first_key, attention.slots.first_value,
              attention.slots.first_gate, bits_of(attention.value_epsilon), bits_of(rope.magnitude)})},
        Arguments(batch.counts, batch.spans, batch.rows, attention.input.values, attention.bias, addresses...,
                  batch.shape.rows, batch.pages_per_slot, attention.splits),
        {batch.shape.rows, heads});
}

/// A block of attend.comp.
struct AttendShape {
    int32_t queries = 0;
    int32_t threads = 0;
    int32_t row_teams = 0;
    int32_t score_row_teams = 0;
    bool values_by_channel = false;

    /// Its shared memory, in units of 16 bytes: a tile or else the scores, and then each query's weights and factor.
    int32_t pool_quads() const {
        const int32_t tile = values_by_channel ? 128 * 9 : page_tokens * 17;
        return std::max(tile, queries * 17) + queries * (9 + 4);
    }
};

AttendShape attend_shape(const Adapter& adapter, bool cooperative, int32_t queries) {
    const TileShape tile = tile_of(adapter, Shader::attend, cooperative);
    const int32_t column_teams = adapter.lanes == 8 && tile.columns == 8 ? 8 : 4;
    // With 8 threads for each query, a thread has 32 sums of a head of 256, which is all that Intel has room for. Teams
    // of 32 have room for twice that, and in a large block they use each loaded tile for two bands of queries.
    const int32_t threads_for_query = adapter.lanes == 32 && queries >= 64 ? 4 : 8;
    const int32_t row_threads = column_teams * adapter.lanes;
    const int32_t row_teams = std::min(queries / tile.rows, threads_for_query * queries / row_threads);
    // Queries come from further away than keys, so such a team takes one band of scores, and twice the keys.
    const int32_t score_row_teams =
        adapter.lanes == 32 && queries == 2 * row_teams * tile.rows ? 2 * row_teams : row_teams;
    return {queries, row_teams * row_threads, row_teams, score_row_teams, !adapter.transposes_tiles};
}

/// The smallest block that takes a span's queries in as few blocks as the device allows, since each converts every
/// tile.
AttendShape small_batch_shape(const Adapter& adapter, bool cooperative, const AttentionArgs& attention) {
    const int32_t wanted = attention.queries_in_span();
    AttendShape best = attend_shape(adapter, cooperative, 16);
    for (const int32_t queries : {32, 48, 64, 96}) {
        const AttendShape shape = attend_shape(adapter, cooperative, queries);
        // The shader has one word of shared memory beside the pool.
        const bool fits = shape.threads <= adapter.most_threads && 16 * shape.pool_quads() < adapter.shared_bytes();
        // Without matrix units, converting is a small part of the work, and the largest block spills on Vega.
        if (!fits || (!cooperative && queries > 64)) break;
        if (ceil_div(wanted, queries) < ceil_div(wanted, best.queries)) best = shape;
    }
    return best;
}

Launch launch_attend(const AttentionArgs& attention, bool cooperative, const AttendShape& shape,
                     const QueryBlocks& blocks, const SelectionRows& selection = {}) {
    const Batch& batch = attention.batch;
    return launch(
        selection.count > 0           ? "attend_selected"
        : !cooperative                ? "attend_plain"
        : attention.input.small_batch ? "attend_narrow"
                                      : "attend_wide",
        {Shader::attend, shape.threads,
         constants_of(attention, {shape.queries, bits_of(attention.scale), bits_of(attention.soft_cap), shape.row_teams,
                                  shape.values_by_channel, shape.pool_quads(), shape.score_row_teams, selection.count}),
         cooperative},
        Arguments(batch.counts, batch.spans, batch.page_tables, attention.pages, attention.queries, attention.partials,
                  attention.weights, selection.blocks, batch.shape.rows, batch.pages_per_slot, attention.splits,
                  blocks.end - 1),
        {attention.cache.heads, attention.splits, blocks.count}, blocks.work);
}

Launch launch_delta(const char* name, Shader shader, const DeltaNetArgs& args, int32_t threads, Grid grid,
                    bool gates = false) {
    const Arguments arguments(args.batch.counts, args.batch.spans, args.input.values, args.output.values,
                              args.output.runs, args.conv, args.decay_rate, args.decay_bias, args.norm.weight,
                              args.states, args.slot_stride, args.heads, args.mixers, args.decays);
    const bool multiplies = shader >= Shader::gemm;
    return launch(name,
                  {shader,
                   threads,
                   {args.key_heads, args.value_heads, args.input.stride, args.input.small_batch,
                    bits_of(args.norm.epsilon), args.key_repeats, args.sigmoid_gate, gates},
                   multiplies},
                  arguments, grid);
}

}  // namespace

Launch prepare_attention(const AttentionArgs& attention) {
    return launch_heads("prepare_attention", attention, false, attention.prepared_heads(), attention.batch.page_tables,
                        attention.pages, attention.queries, attention.frequencies, attention.query_norm.weight,
                        attention.key_norm.weight);
}

Launch finish_attention(const AttentionArgs& attention) {
    return launch_heads("finish_attention", attention, true, attention.heads, attention.partials, attention.weights,
                        attention.sinks, attention.output.values, attention.output.runs, nullptr);
}

Launch copy_kv(const AttentionArgs& attention, std::byte* f16_pages, const DeviceTraits& traits) {
    const Batch& batch = attention.batch;
    const int32_t blocks = kv_copy_blocks(attention, traits);
    return launch("copy_kv", {Shader::copy_kv, 256, constants_of(attention, {})},
                  Arguments(batch.counts, batch.spans, batch.page_tables, attention.pages, f16_pages,
                            batch.pages_per_slot, blocks),
                  {attention.cache.heads, blocks});
}

std::vector<Launch> attend(const AttentionArgs& attention, const DeviceTraits& traits) {
    const bool cooperative = traits.unit_for(KernelFamily::attention) != MatrixUnit::none;
    const int32_t candidate = traits.options[KernelFamily::attention].tile_shape;
    const AttendShape shape = attention.input.small_batch
                                  ? small_batch_shape(*traits.adapter, cooperative, attention)
                                  : attend_shape(*traits.adapter, cooperative,
                                                 cooperative && candidate == 1 ? 96 : prefill_attention_queries);
    std::vector<Launch> launches;
    for (const QueryBlocks& blocks :
         cut_query_blocks(attention, shape.queries, !cooperative, most_work_in_submission(traits.multiprocessors))) {
        launches.push_back(launch_attend(attention, cooperative, shape, blocks));
        launches.back().independent = launches.size() > 1;
    }
    return launches;
}

std::vector<Launch> attend_selected(const AttentionArgs& attention, const SelectionRows& selection,
                                    const DeviceTraits& traits) {
    const bool cooperative = traits.unit_for(KernelFamily::attention) != MatrixUnit::none;
    const AttendShape shape = attend_shape(*traits.adapter, cooperative, op::Selection::largest_group);
    std::vector<Launch> launches;
    for (const QueryBlocks& rows :
         cut_selected_rows(attention, selection, !cooperative, most_work_in_submission(traits.multiprocessors))) {
        launches.push_back(launch_attend(attention, cooperative, shape, rows, selection));
        launches.back().independent = launches.size() > 1;
    }
    return launches;
}

Launch select_blocks(const SelectBlocksArgs& args) {
    const Batch& batch = args.batch;
    const op::Rope& rope = args.rope;
    // Where a block has only 128 channels to give out, each thread takes one.
    const bool by_channel = args.stage <= SelectBlocksArgs::Stage::keep;
    const double work = 2.0 * args.scored_rows() * args.scores_in_line() * args.query_floats;
    return launch(
        args.name(),
        {Shader::select_blocks,
         by_channel ? op::index_head_size : args.threads,
         {static_cast<int32_t>(args.stage), args.input.stride, args.input.small_batch, args.selection.count,
          rope.channels / 2, rope.sections[0], rope.sections[1], rope.sections[2], bits_of(rope.magnitude),
          bits_of(args.query_norm.epsilon), bits_of(args.key_norm.epsilon)}},
        Arguments(batch.counts, batch.spans, batch.rows, batch.page_tables, args.input.values, args.query_norm.weight,
                  args.key_norm.weight, args.frequencies, args.pages, args.rings, args.scores, args.selection.blocks,
                  args.queries, args.slot_stride, batch.pages_per_slot, args.first_row),
        args.grid(), args.stage == SelectBlocksArgs::Stage::score ? 8 * work : 0);
}

Launch delta_recurrence(const DeltaNetArgs& delta_net, const DeviceTraits& /*traits*/) {
    Launch result = launch_delta(delta_net.replays ? "delta_replay" : "delta_recurrence", Shader::delta_recurrence,
                                 delta_net, 4 * delta_head_size, {delta_net.value_heads, delta_net.batch.shape.spans});
    result.bytes = 2.0 * sizeof(DeltaHeadState) * delta_net.value_heads * delta_net.batch.shape.spans;
    result.independent = delta_net.independent;
    return result;
}

Launch delta_convolve(const DeltaNetArgs& delta_net) {
    return launch_delta("delta_convolve", Shader::delta_ends, delta_net, 128,
                        {delta_net.conv_heads(), delta_net.most_chunks()});
}

Launch delta_solve(const DeltaNetArgs& delta_net, const DeviceTraits& /*traits*/) {
    return launch_delta("delta_solve", Shader::delta_solve, delta_net, 256,
                        {delta_net.value_heads, delta_net.most_chunks()});
}

Launch delta_scan(const DeltaNetArgs& delta_net, const DeviceTraits& /*traits*/) {
    return launch_delta("delta_scan", Shader::delta_scan, delta_net, 256,
                        {4 * delta_net.value_heads, delta_net.batch.shape.spans});
}

Launch delta_gate(const DeltaNetArgs& delta_net) {
    return launch_delta("delta_gate", Shader::delta_ends, delta_net, 128,
                        {delta_net.value_heads, delta_net.most_chunks()}, true);
}

}  // namespace quern::gpu
