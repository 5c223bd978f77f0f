#include "doctor/scenarios.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <numeric>

#include "doctor/block_indexer.h"

namespace quern::doctor {

using enum ActivationRole;
using enum TensorType;

void feed_forward(Rig& rig, int32_t width, int32_t inner, const std::vector<TensorType>& types,
                  const std::vector<float>& start, const std::vector<float>& inputs) {
    const Address residual = rig.plain(width, start);
    const Activations normed = rig.activations(input, width);
    const Activations hidden = rig.activations(input, inner);
    rig.add(op::Norm{{residual, rig.norm(width), normed}});
    const op::GateUp gate_up{
        normed, {rig.matrix(types[0], inner, width)}, {rig.matrix(types[1], inner, width)}, hidden};
    rig.add(gate_up);
    rig.watch("hidden", gate_up);
    const Activations fresh = inputs.empty() ? hidden : rig.packed(input, inner, inputs);
    rig.add(op::ProjectAdd{fresh, {rig.matrix(types[2], width, inner)}, {residual, rig.norm(width), normed}});
    rig.watch("residual", residual, width, rig.rows());
    rig.watch("normed", input, normed);
    const op::Project project{normed,
                              {rig.matrix(types[0], width, width), rig.matrix(types[2], 48, width),
                               rig.matrix(f32, 6, width), rig.matrix(q8_0, 6, width)},
                              4,
                              rig.activations(output, width + 60)};
    rig.add(project);
    rig.watch("projected", output, project.output);
    rig.run();
}

Check feed_forward_check(const RowCase& rows, int32_t width, int32_t inner, const std::vector<TensorType>& types) {
    return {fmt::format("products of {} rows with {} by {} weights in {}", rows.rows, inner, width,
                        type_info(types[0]).name),
            [=](Rig& rig) {
                rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
                const std::vector<float> start = rig.random(size_t{1} * rig.rows() * width, 0.3F);
                feed_forward(rig, width, inner, types, start, rig.random(size_t{1} * rig.rows() * inner));
            },
            // A product rounds four times. SiLU about doubles the gate's relative error, so it counts as three products
            // beside the up matrix's one.
            after_roundings(16)};
}

void mix_experts(Rig& rig, const ExpertsCase& test, int32_t all_rows) {
    const auto [rows, width, inner, count, used, types, on_host] = test;
    rig.set_batch(rows.kind, {{rows.rows}}, rows.padding);
    // A near tie may go either way, so the router just reads the first columns, where the chosen are well apart. Every
    // row but each eighth takes expert 1, which then has far more rows than the others.
    std::vector<float> inputs = rig.random(size_t{1} * all_rows * width);
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::mt19937 generator(3);
    for (int64_t row = 0; row < all_rows; ++row) {
        std::shuffle(order.begin(), order.end(), generator);
        if (row % 8 != 0) std::iter_swap(order.begin(), std::find(order.begin(), order.end(), 1));
        for (int32_t rank = 0; rank < count; ++rank)
            inputs[row * width + order[rank]] = 1 - 0.25F * static_cast<float>(std::min(rank, used));
    }
    std::vector<float> picks(size_t{1} * count * width);
    for (int64_t expert = 0; expert < count; ++expert) picks[expert * (width + 1)] = 1;
    const op::Route route{rig.packed(input, width, {inputs.end() - ptrdiff_t{rows.rows} * width, inputs.end()}),
                          {.linear = {rig.loaded({{}, f32, count, width}, std::as_bytes(std::span(picks)))},
                           .used = used,
                           .shared_gate = rig.matrix(f32, 1, width)},
                          rig.plain(2 * used + 2)};
    op::Experts experts{route.input, route.choices, count, used};
    experts.shared = {{rig.matrix(types[2], inner, width)},
                      {rig.matrix(types[2], inner, width)},
                      {rig.matrix(types[2], width, inner)}};
    rig.keeps_on_host = on_host;
    experts.routed = {{rig.matrix(types[0], count * inner, width)},
                      {rig.matrix(types[0], count * inner, width)},
                      {rig.matrix(types[1], count * width, inner)}};
    experts.residual = {rig.plain(width, std::vector(size_t{1} * rows.rows * width, 0.0625F)), rig.norm(width),
                        route.input};
    rig.add(route);
    rig.add(experts);
    rig.watch("residual", experts.residual.stream, width, rows.rows);
    rig.watch("normed", input, experts.residual.normed);
    rig.run();
}

/// As a feed-forward network, with a third product and the weights of the choices.
Check experts_check(const ExpertsCase& test) {
    return {fmt::format("{} rows through {} experts in {}", test.rows.rows, test.count, type_info(test.types[0]).name),
            [=](Rig& rig) { mix_experts(rig, test, test.rows.rows); }, after_roundings(24)};
}

op::Attention describe(Rig& rig, const AttentionCase& test, bool filled) {
    op::Attention attention{.heads = test.heads, .gated = test.qwen35};
    attention.rope = {.channels = test.qwen35 ? test.head_size / 4 : test.head_size,
                      .adjacent_pairs = test.adjacent_pairs};
    std::vector<float> frequencies(attention.rope.channels / 2);
    for (size_t j = 0; j < frequencies.size(); ++j)
        frequencies[j] = std::pow(1e4F, -static_cast<float>(j) / frequencies.size());
    attention.rope.frequencies = rig.upload(frequencies);
    if (test.qwen35) {
        attention.query_norm = rig.norm(test.head_size);
        attention.key_norm = rig.norm(test.head_size);
        attention.rope.sections[0] = attention.rope.sections[1] = 3;
        attention.rope.sections[2] = 2;
    } else {
        attention.bias = rig.upload(rig.random(test.width(), 0.5F));
    }
    if (test.sinks) attention.sinks = rig.upload(rig.random(test.heads, 1, 3));
    attention.scale = 1 / std::sqrt(static_cast<float>(test.head_size));
    attention.soft_cap = test.soft_cap;
    attention.window = test.window;
    attention.sees_whole_span = test.sees_whole_span;
    attention.kv_source = test.kv_source;
    attention.value_epsilon = test.norms_values ? 0.5F : 0;
    attention.gates_last = test.gates_last;
    attention.rope.magnitude = test.rope_magnitude;
    attention.cache = {{}, test.key_type, test.value_type, test.kv_heads, test.head_size};
    if (filled) rig.fill_cache(attention.cache);
    return attention;
}

op::Attention with_f16_copy(Rig& rig, op::Attention attention) {
    attention.f16_copy = {.pages = rig.allocate(op::KvCopy::shape_for(attention.cache).page_bytes() * rig.pages()),
                          .least_queries = 0};
    return attention;
}

void attend(Rig& rig, op::Attention attention, const AttentionCase& test, const std::vector<float>& inputs) {
    // As for an image, whose positions differ between components.
    for (BatchRow& row : rig.batch_rows()) {
        row.position[1] += 5;
        row.position[2] += 17;
    }
    if (!attention.stores()) {
        // As an earlier layer would.
        const int32_t width = 2 * test.kv_heads * test.head_size;
        rig.add(op::Attention{
            .input = rig.packed(ActivationRole::output, width, rig.random(size_t{1} * rig.rows() * width)),
            .cache = attention.cache});
    }
    if (test.selected_blocks > 0) attention.selection = random_selection(rig, test.selected_blocks);
    attention.input = rig.packed(ActivationRole::output, test.width(), inputs);
    attention.output = rig.activations(ActivationRole::input, test.heads * test.head_size);
    rig.add(attention);
    rig.watch("output", ActivationRole::input, attention.output);
    rig.run();
}

/// A second batch reads what the first one stored. Queries, keys, weights, values and the output may each be rounded,
/// and a new key or value that lies between two codes may take either.
Check attention_check(const AttentionCase& test, bool twice) {
    return {fmt::format("attention of {} rows after {} tokens, with heads of {} in {}", test.spans[0].rows,
                        test.spans[0].past, test.head_size, type_info(test.key_type).name),
            [=](Rig& rig) {
                rig.set_batch(test.kind, test.spans, 3);
                const op::Attention attention = describe(rig, test);
                attend(rig, attention, test, rig.random(size_t{1} * rig.rows() * test.width()));
                if (!twice) return;
                rig.continue_batch(std::vector<int32_t>(test.spans.size(), 1));
                attend(rig, attention, test, rig.random(size_t{1} * rig.rows() * test.width()));
            },
            after_roundings(7)};
}

DeltaMixer::DeltaMixer(Rig& rig, int32_t key_heads, int32_t value_heads, int32_t slots, int32_t key_repeats)
    : heads(slots * value_heads) {
    std::vector<float> rates(value_heads);
    // From a head that hardly forgets to one that forgets at once.
    for (int32_t head = 0; head < value_heads; ++head)
        rates[head] = head % 3 == 0 ? -0.002F : head % 3 == 1 ? -0.3F : -12;
    const std::vector<float> values = rig.random(size_t{1} * heads * state_floats, 0.3F);
    std::vector<DeltaHeadState> states(heads);
    std::memcpy(states.data(), values.data(), values.size() * sizeof(float));
    // Value heads that share a key head have equal copies of its history.
    for (int32_t head = 0; head < heads; ++head) {
        const int32_t key_head = head % value_heads / key_repeats % key_heads;
        const DeltaHeadState& first = states[head - head % value_heads + key_head * key_repeats];
        for (int32_t age = 0; age < 3; ++age)
            std::memmove(states[head].history[age], first.history[age], 2 * sizeof first.history[0][0]);
    }
    delta_net = {
        .key_heads = key_heads,
        .value_heads = value_heads,
        .key_repeats = key_repeats,
        .conv = rig.upload(rig.random(size_t{4} * (2 * key_heads + value_heads) * delta_head_size, 0.4F, 0.15F)),
        .decay_rate = rig.upload(rates),
        .decay_bias = rig.upload(rig.random(value_heads)),
        .norm = rig.norm(delta_head_size),
        .states = rig.upload(states),
        .slot_stride = value_heads * sizeof(DeltaHeadState)};
    // About the mean square of a head's outputs, so that the norm does not undo a wrong scale of the queries.
    delta_net.norm.epsilon = 1e-4F;
}

void DeltaMixer::run(Rig& rig) {
    // With a mean, keys overlap as real ones do. Queries overlap them too: were a sequence's first q.k near zero,
    // its output would be all rounding error, scaled up by the norm.
    const std::vector<float> inputs = rig.random(size_t{1} * rig.rows() * width(), 1, 0.5F);
    delta_net.input = rig.packed(ActivationRole::output, width(), inputs);
    delta_net.output = rig.activations(ActivationRole::input, delta_net.value_heads * delta_head_size);
    rig.add(delta_net);
    rig.watch("output", ActivationRole::input, delta_net.output);
    rig.run();
    // A row of the input ends with z, and then a and b.
    const int32_t z_end = width() - 2 * delta_net.value_heads;
    for (auto row = inputs.begin(); row != inputs.end(); row += width()) {
        std::transform(row + z_end - delta_net.output.width, row + z_end, std::back_inserter(rig.results.back().gates),
                       [&](float z) { return (delta_net.sigmoid_gate ? 1 : z) / (1 + std::exp(-z)); });
    }
    // They are compared apart, since the history would dwarf the memory of a head that forgets quickly.
    Table memories{"memory", delta_head_size * delta_head_size};
    Table histories{"history", state_floats - memories.width};
    const std::vector<float> states = rig.download<float>(delta_net.states, size_t{1} * heads * state_floats);
    for (auto state = states.begin(); state != states.end(); state += state_floats) {
        memories.values.insert(memories.values.end(), state, state + memories.width);
        histories.values.insert(histories.values.end(), state + memories.width, state + state_floats);
    }
    rig.results.push_back(std::move(memories));
    rig.results.push_back(std::move(histories));
}

/// The chunked form rounds q, k, v, the state, two triangular matrices, two intermediates and the output twice.
Check delta_net_check(RowKind kind, const std::vector<SpanCase>& spans, int32_t key_heads, int32_t value_heads,
                      int32_t key_repeats) {
    return {fmt::format("DeltaNet of {} rows with {} heads", spans[0].rows, value_heads),
            [=](Rig& rig) {
                rig.set_batch(kind, spans, 2);
                DeltaMixer mixer(rig, key_heads, value_heads, static_cast<int32_t>(spans.size()), key_repeats);
                mixer.run(rig);
                rig.continue_batch(std::vector<int32_t>(spans.size(), 2));
                mixer.run(rig);
            },
            after_roundings(10)};
}

}  // namespace quern::doctor
