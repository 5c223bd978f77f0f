// The launches of attention and DeltaNet.

#include "backends/vulkan/queue.h"

namespace quern::gpu {
namespace {

/// Those of attention.glsl, and then the shader's own.
std::vector<int32_t> constants_of(const Attention& attention, std::initializer_list<int32_t> own) {
    const KvCache& cache = attention.cache;
    std::vector<int32_t> all{cache.head_size,
                             cache.heads,
                             attention.group,
                             static_cast<int32_t>(cache.key_type),
                             static_cast<int32_t>(cache.value_type),
                             attention.window,
                             attention.sees_whole_span,
                             attention.input.narrow};
    all.insert(all.end(), own);
    return all;
}

template <class... Own>
Launch launch_heads(const char* name, const Attention& attention, bool finishes, int32_t heads, Own... own) {
    const Batch& batch = attention.batch;
    const op::Rope& rope = attention.rope;
    return launch(
        name,
        {Shader::attention_heads, attention.cache.head_size > 256 ? 64 : 32,
         constants_of(attention, {finishes, attention.gated, attention.input.stride, attention.key_rotation,
                                  attention.value_rotation, rope.channels / 2, rope.adjacent_pairs, rope.sections[0],
                                  rope.sections[1], rope.sections[2], bits_of(attention.query_norm.epsilon),
                                  bits_of(attention.key_norm.epsilon), attention.sinks != nullptr})},
        Arguments(batch.counts, batch.spans, batch.rows, attention.input.values, attention.bias, own...,
                  batch.shape.rows, batch.pages_per_slot, attention.splits),
        {batch.shape.rows, heads});
}

int32_t block_queries(const Attention& attention) {
    return attention.input.narrow ? 16 : wide_attention_queries;
}

/// Takes `blocks` blocks of queries, from `last_block` downwards.
Launch attend_blocks(const Attention& attention, const DeviceTraits& traits, int32_t last_block, int32_t blocks,
                     double work) {
    const bool cooperative = traits.unit_for(KernelFamily::attention) != MatrixUnit::none;
    const bool narrow = attention.input.narrow;
    const Batch& batch = attention.batch;
    const auto start = [=](Queue& queue) {
        // Four teams lie across the keys or the channels. With few lanes, two rounds of them keep the sums in
        // registers.
        const int32_t lanes = queue.adapter.lanes;
        const bool doubled = lanes < 32 && tile_of(queue.adapter, cooperative).rows <= 8;
        queue.dispatch(
            {Shader::attend, (narrow ? 4 : 8) * (doubled ? 2 : 1) * lanes,
             constants_of(attention, {block_queries(attention), bits_of(attention.scale), bits_of(attention.soft_cap)}),
             cooperative},
            Arguments(batch.counts, batch.spans, batch.page_tables, attention.pages, attention.queries,
                      attention.partials, attention.weights, batch.shape.rows, batch.pages_per_slot, attention.splits,
                      last_block),
            {attention.cache.heads, attention.splits, blocks});
        queue.work += work;
    };
    return {!cooperative ? "attend_plain" : narrow ? "attend_narrow" : "attend_wide", start};
}

/// For a shader that multiplies tiles, `threads` counts subgroups.
Launch launch_delta(const char* name, Shader shader, const DeltaNet& own, int32_t threads, Grid grid,
                    bool gates = false) {
    const Arguments arguments(own.batch.counts, own.batch.spans, own.input.values, own.output.values, own.output.runs,
                              own.conv, own.decay_rate, own.decay_bias, own.norm.weight, own.states, own.slot_stride,
                              own.heads, own.mixers, own.decays);
    return {name, [=](Queue& queue) {
                const bool multiplies = shader >= Shader::gemm;
                queue.dispatch({shader,
                                multiplies ? threads * queue.adapter.lanes : threads,
                                {own.key_heads, own.value_heads, own.input.stride, own.input.narrow,
                                 bits_of(own.norm.epsilon), gates},
                                multiplies},
                               arguments, grid);
            }};
}

}  // namespace

Launch prepare_attention(const Attention& attention) {
    return launch_heads("prepare_attention", attention, false, attention.heads + 2 * attention.cache.heads,
                        attention.batch.page_tables, attention.pages, attention.queries, attention.frequencies,
                        attention.query_norm.weight, attention.key_norm.weight);
}

Launch finish_attention(const Attention& attention) {
    return launch_heads("finish_attention", attention, true, attention.heads, attention.partials, attention.weights,
                        attention.sinks, attention.output.values, attention.output.runs, nullptr);
}

Launch attend(const Attention& attention, const DeviceTraits& traits) {
    const int32_t blocks = attention.most_query_blocks(block_queries(attention));
    return attend_blocks(attention, traits, blocks - 1, blocks, 0);
}

std::vector<Launch> attend_in_parts(const Attention& attention, const DeviceTraits& traits) {
    const double slowness = traits.unit_for(KernelFamily::attention) == MatrixUnit::none ? 8 : 1;
    const double block_work = slowness * 4 * wide_attention_queries * attention.cache.heads *
                              attention.cache.head_size * page_tokens * attention.batch.pages_per_slot;
    const auto most =
        static_cast<int32_t>(std::clamp(most_work_in_submission(traits.multiprocessors) / block_work, 1.0, 65535.0));
    std::vector<Launch> parts;
    for (int32_t left = attention.most_query_blocks(wide_attention_queries); left > 0; left -= most) {
        parts.push_back(
            attend_blocks(attention, traits, left - 1, std::min(left, most), std::min(left, most) * block_work));
        parts.back().independent = parts.size() > 1;
    }
    return parts;
}

Launch delta_recurrence(const DeltaNet& delta_net) {
    Launch result = launch_delta(delta_net.replays ? "delta_replay" : "delta_recurrence", Shader::delta_recurrence,
                                 delta_net, 4 * delta_head_size, {delta_net.value_heads, delta_net.batch.shape.spans});
    result.bytes = 2.0 * sizeof(DeltaHeadState) * delta_net.value_heads * delta_net.batch.shape.spans;
    result.independent = delta_net.independent;
    return result;
}

Launch delta_convolve(const DeltaNet& delta_net) {
    return launch_delta("delta_convolve", Shader::delta_ends, delta_net, 128,
                        {delta_net.conv_heads(), delta_net.most_chunks()});
}

Launch delta_solve(const DeltaNet& delta_net, const DeviceTraits& /*traits*/) {
    return launch_delta("delta_solve", Shader::delta_solve, delta_net, 8,
                        {delta_net.value_heads, delta_net.most_chunks()});
}

Launch delta_scan(const DeltaNet& delta_net, const DeviceTraits& /*traits*/) {
    return launch_delta("delta_scan", Shader::delta_scan, delta_net, 8,
                        {4 * delta_net.value_heads, delta_net.batch.shape.spans});
}

Launch delta_gate(const DeltaNet& delta_net) {
    return launch_delta("delta_gate", Shader::delta_ends, delta_net, 128,
                        {delta_net.value_heads, delta_net.most_chunks()}, true);
}

}  // namespace quern::gpu
