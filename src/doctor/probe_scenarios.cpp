// Builds each probe's operation on random data. probes.cpp says what a probe's keys mean.

#include "doctor/probe_scenarios.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/arithmetic.h"
#include "base/fail.h"
#include "device/sampling.h"
#include "doctor/block_indexer.h"
#include "doctor/mamba_mixer.h"
#include "doctor/probe_parts.h"
#include "doctor/probes.h"
#include "formats/blocks.h"

namespace quern::doctor {
namespace {

using enum ActivationRole;

TensorType weight_type(const Json& probe, size_t index = 0) {
    return type_named(probe.at("types").at(index));
}

op::Linear linear_of(Rig& rig, const Json& probe, TensorType type, int32_t rows, int32_t columns) {
    rig.keeps_on_host = probe.contains("on_host");
    const op::Linear linear{rig.matrix(type, rows, columns), optional_vector(rig, probe, "bias", rows)};
    rig.keeps_on_host = false;
    return linear;
}

/// One row is cheap enough to take the matrix's real depth, by which a back end may divide its work. The GEMVs of many
/// rows get enough of it for their loops to turn.
int32_t depth_for(const Json& probe, const RowCase& batch) {
    const int32_t columns = probe.at("columns");
    if (batch.rows == 1) return columns;
    return batch.rows == 17 && batch.kind == RowKind::generated ? std::min(columns, 2048 + shrunk(columns))
                                                                : shrunk(columns);
}

/// A product's input comes from a Norm in a model's first layer, and later from the ending of the product before it,
/// which may leave the norm half done. Prompts try the first, and generated rows the second.
Activations normed_input(Rig& rig, const RowCase& batch, int32_t width) {
    const op::Residual residual{plain_rows(rig, width), rig.norm(width), rig.activations(input, width)};
    if (batch.kind == RowKind::prompt) {
        rig.add(op::Norm{residual});
    } else {
        constexpr int32_t depth = 256;
        const Activations earlier = rig.packed(input, depth, random_rows(rig, depth, 0.1F));
        rig.add(op::ProjectAdd{earlier, {rig.matrix(TensorType::q8_0, width, depth)}, residual});
    }
    return residual.normed;
}

// Products.

void try_embed(Rig& rig, const Json& probe, const RowCase& batch) {
    start(rig, batch);
    const int32_t tokens = probe.at("rows");
    const int32_t width = depth_for(probe, batch);
    for (int32_t row = 0; row < batch.rows; ++row) rig.batch_rows()[row].token = (tokens - 1 + 37 * row) % tokens;
    // A draft, which only the device knows.
    if (batch.rows > 1) rig.batch_rows()[1].token = -1;
    const op::Embed embed{linear_of(rig, probe, weight_type(probe), tokens, width).matrix, rig.plain(width),
                          rig.upload(std::vector{tokens / 2})};
    rig.add(embed);
    rig.watch("the residual", embed.residual, width, batch.rows);
    rig.run();
}

void try_project(Rig& rig, const Json& probe, const RowCase& batch) {
    start(rig, batch);
    op::Project project{normed_input(rig, batch, depth_for(probe, batch))};
    int32_t width = 0;
    for (const int32_t rows : probe.at("rows").get<std::vector<int32_t>>()) {
        const TensorType type = weight_type(probe, project.count);
        project.matrices[project.count++] = linear_of(rig, probe, type, rows, project.input.width).matrix;
        width += rows;
    }
    project.output = rig.activations(output, width);
    rig.add(project);
    run_to(rig, output, project.output);
}

void try_gate_up(Rig& rig, const Json& probe, const RowCase& batch) {
    start(rig, batch);
    const int32_t rows = probe.at("rows");
    const int32_t depth = depth_for(probe, batch);
    op::GateUp gate_up{.input = normed_input(rig, batch, depth),
                       .up = linear_of(rig, probe, weight_type(probe), rows, depth),
                       .output = rig.activations(input, rows),
                       .activation = probe.at("activation")};
    if (is_gated(gate_up.activation)) gate_up.gate = linear_of(rig, probe, weight_type(probe, 1), rows, depth);
    rig.add(gate_up);
    rig.watch("the output", gate_up);
    rig.run();
}

void try_project_add(Rig& rig, const Json& probe, const RowCase& batch) {
    start(rig, batch);
    const int32_t width = probe.at("rows");
    const int32_t depth = depth_for(probe, batch);
    const op::ProjectAdd product{rig.packed(input, depth, random_rows(rig, depth)),
                                 linear_of(rig, probe, weight_type(probe), width, depth), ending_of(rig, probe, width)};
    rig.add(product);
    run_to(rig, product.residual);
}

void try_head(Rig& rig, const Json& probe, const RowCase& batch) {
    std::vector<int32_t> outputs(batch.kind == RowKind::generated ? batch.rows : 1);
    std::iota(outputs.rbegin(), outputs.rend(), batch.rows - static_cast<int32_t>(outputs.size()));
    rig.set_batch(batch.kind, {{batch.rows}}, batch.padding, outputs);
    const int32_t tokens = probe.at("rows");
    const int32_t width = depth_for(probe, batch);
    const op::Head head{plain_rows(rig, width), probe.contains("no_norm") ? op::NormWeights{} : rig.norm(width),
                        rig.matrix(weight_type(probe), tokens, width), rig.plain(width), rig.plain(tokens)};
    rig.add(head);
    rig.watch("the hidden state", head.hidden, width, static_cast<int32_t>(outputs.size()));
    rig.watch("the logits", head.logits, tokens, static_cast<int32_t>(outputs.size()));
    rig.run();
}

// Mixtures of experts.

/// A near tie may go either way, so expert e's logit is the input's column e, and the chosen ones are well apart.
void try_route(Rig& rig, const Json& probe, const RowCase& batch) {
    start(rig, batch);
    const int32_t experts = probe.at("experts");
    const int32_t used = probe.at("used");
    const int32_t width = round_up(experts, 256);
    std::vector<float> inputs = random_rows(rig, width, 0.3F);
    for (int64_t row = 0; row < batch.rows; ++row) {
        for (int32_t rank = 0; rank < experts; ++rank)
            inputs[row * width + (rank + 11 * row) % experts] = 1 - 2.0F * std::min(rank, used) / used;
    }
    std::vector<float> identity(size_t{1} * experts * width);
    for (int64_t expert = 0; expert < experts; ++expert) identity[expert * (width + 1)] = 1;
    // The table types cannot be written.
    const TensorType type = is_table_type(weight_type(probe)) ? TensorType::f32 : weight_type(probe);
    std::vector<std::byte> stored(stored_bytes(type, identity.size()));
    quantise(type, identity, stored);
    const auto same_for_all = [&](const char* key, float value) {
        return probe.contains(key) ? rig.upload(std::vector(experts, value)) : Address{};
    };
    op::Route route{rig.packed(input, width, inputs),
                    {.linear = {rig.loaded({{}, type, experts, width}, stored), same_for_all("bias", 0.25F)},
                     .used = used,
                     .scoring = probe.at("scoring"),
                     .selection_bias = same_for_all("selection_bias", 0.125F),
                     .renormalises = probe.contains("renormalises"),
                     .expert_scales = same_for_all("expert_scales", 1.5F)},
                    rig.plain(2 * (used + 1))};
    if (probe.at("types").size() > 1) route.router.shared_gate = rig.matrix(weight_type(probe, 1), 1, width);
    rig.add(route);
    rig.run();

    // Each expert's weight has a column, so that a wrong choice is a large error. The last is the shared expert's.
    const auto choices = rig.download<op::Choice>(route.choices, size_t{1} * batch.rows * (used + 1));
    Table weights{"the experts' weights", experts + 1, std::vector<float>(size_t{1} * batch.rows * (experts + 1))};
    for (size_t i = 0; i < choices.size(); ++i) {
        const bool shared = (i + 1) % (used + 1) == 0;
        const int32_t column = shared ? experts : std::clamp(choices[i].expert, 0, experts);
        weights.values[i / (used + 1) * weights.width + column] += choices[i].weight;
    }
    rig.results.push_back(std::move(weights));
}

void try_experts(Rig& rig, const Json& probe, const RowCase& batch) {
    const bool cached = probe.contains("cached");
    // With 9 experts, a prompt of 65 rows still goes through a cache, and one of 200 is streamed past it.
    const int32_t count = cached ? 9 : 5;
    constexpr int32_t used = 2;
    start(rig, batch);
    const int32_t width = probe.at("width");
    size_t next_type = 0;
    const auto network_of = [&](const char* key, int32_t copies) {
        if (!probe.contains(key)) return op::FeedForward{};
        Json description = probe.at(key);
        if (batch.rows <= max_generated_rows) description.erase("on_host");
        const int32_t inner = description.at("inner");
        rig.keeps_for_cache = cached && copies > 1;
        op::FeedForward network{.activation = description.at("activation")};
        network.up = linear_of(rig, description, weight_type(probe, next_type++), copies * inner, width);
        if (is_gated(network.activation))
            network.gate = linear_of(rig, description, weight_type(probe, next_type++), copies * inner, width);
        network.down = linear_of(rig, description, weight_type(probe, next_type++), copies * width, inner);
        rig.keeps_for_cache = false;
        return network;
    };
    // Expert 0 gets every row, and the others share them.
    std::vector<op::Choice> choices;
    for (int32_t row = 0; row < batch.rows; ++row)
        choices.insert(choices.end(), {{1 + row % (count - 1), 0.625F}, {0, 0.375F}, {0, 0.5F}});
    op::Experts experts{
        normed_input(rig, batch, width), rig.plain(2 * (used + 1)),   count, used, network_of("routed", count),
        network_of("shared", 1),         ending_of(rig, probe, width)};
    if (cached) {
        // Another layer has half of the slots, so that this one lacks some experts.
        op::Experts other = experts;
        rig.cache_experts(std::array{&other, &experts}, 5);
    }
    rig.device().write(experts.choices, std::as_bytes(std::span(choices)));
    rig.add(experts);
    run_to(rig, experts.residual);
}

// Mixers.

op::Rope rope_of(Rig& rig, const Json& probe) {
    const Json& described = probe.at("rope");
    op::Rope rope{.channels = described.at("channels"),
                  .adjacent_pairs = described.at("adjacent_pairs"),
                  .magnitude = probe.contains("rope_magnitude") ? 1.25F : 1};
    for (size_t i = 0; i < std::size(rope.sections); ++i) rope.sections[i] = described.at("sections").at(i);
    std::vector<float> frequencies(rope.channels / 2);
    for (size_t j = 0; j < frequencies.size(); ++j)
        frequencies[j] = std::pow(1e4F, -static_cast<float>(j) / frequencies.size());
    if (!frequencies.empty()) rope.frequencies = rig.upload(frequencies);
    return rope;
}

void try_select_blocks(Rig& rig, const Json& probe, const RowCase& batch) {
    // One row has more blocks than a device's threads take at once.
    const std::vector<SpanCase> spans = spans_of(batch, batch.rows == 1 ? 4403 : 47);
    rig.set_batch(batch.kind, spans, batch.padding);
    BlockIndexer indexer(rig, batch.rows == 1 ? probe.at("blocks").get<int32_t>() : 12, rope_of(rig, probe));
    if (probe.at("blocks") == 0) {
        indexer.only_store(rig);
    } else {
        indexer.run(rig);
    }
    // Further tokens read what was stored, and complete a block from the ring.
    rig.continue_batch(
        std::vector<int32_t>(spans.size(), std::min(batch.rows / static_cast<int32_t>(spans.size()), 3)));
    indexer.select.selection.count = 5;
    indexer.run(rig);
}

void try_attention(Rig& rig, const Json& probe, const RowCase& batch) {
    const int32_t group = probe.at("group");
    const int32_t kv_heads = batch.rows <= 3 ? 2 : 1;
    // One row looks back far enough for the context to be split among blocks.
    const AttentionCase test{.spans = spans_of(batch, batch.rows == 1 ? 1100 : 47),
                             .kind = batch.kind,
                             .heads = std::max(group, 1) * kv_heads,
                             .kv_heads = kv_heads,
                             .head_size = probe.at("head_size"),
                             .key_type = type_named(probe.at("key_type")),
                             .value_type = type_named(probe.at("value_type")),
                             .qwen35 = probe.contains("gated"),
                             .sinks = probe.contains("sinks"),
                             .soft_cap = probe.contains("soft_cap") ? 3.0F : 0,
                             .window = probe.contains("window") ? 40 : 0,
                             .sees_whole_span = probe.contains("sees_whole_span"),
                             .kv_source = probe.contains("values_from_keys") ? op::KvSource::keys
                                          : probe.contains("shared_cache")   ? op::KvSource::cache
                                                                             : op::KvSource::keys_and_values,
                             .norms_values = probe.contains("value_norm"),
                             .gates_last = probe.contains("gates_last"),
                             .selected_blocks = !probe.contains("selected") ? 0
                                                : batch.rows == 1           ? 70
                                                                            : 12};
    rig.set_batch(batch.kind, test.spans, batch.padding);
    op::Attention attention = describe(rig, test);
    attention.bias = optional_vector(rig, probe, "bias", test.width());
    attention.query_norm = optional_norm(rig, probe, "query_norm", test.head_size);
    attention.key_norm = optional_norm(rig, probe, "key_norm", test.head_size);
    attention.rope = rope_of(rig, probe);
    if (group > 0) {
        attend(rig, attention, test, random_rows(rig, test.width()));
    } else {
        op::Attention storing = attention;
        storing.heads = 0;
        const int32_t width = storing.slots().count * test.head_size;
        storing.input = rig.packed(output, width, random_rows(rig, width));
        rig.add(storing);
        rig.run();
    }
    // A batch that is large enough to pay for the copy would keep the reference busy for seconds.
    if (probe.contains("f16_copy") && batch.rows > max_generated_rows)
        attend(rig, with_f16_copy(rig, attention), test, random_rows(rig, test.width()));
    if (batch.rows == 1 && group > 0) return;
    // A further token reads what was stored.
    rig.continue_batch(std::vector<int32_t>(test.spans.size(), 1));
    attend(rig, attention, test, random_rows(rig, test.width()));
}

/// Prompts of an odd length hold back their last rows, as a turn does.
void hold_back_header(Rig& rig, const RowCase& batch) {
    if (batch.kind == RowKind::prompt && batch.rows % 2 == 1) rig.batch_spans().back().held_back = 3;
}

void try_delta_net(Rig& rig, const Json& probe, const RowCase& batch) {
    const std::vector<SpanCase> spans = spans_of(batch, 5);
    const int32_t key_heads = batch.rows <= 3 ? 2 : 1;
    rig.set_batch(batch.kind, spans, batch.padding);
    hold_back_header(rig, batch);
    DeltaMixer mixer(rig, key_heads, key_heads * probe.at("group").get<int32_t>(), static_cast<int32_t>(spans.size()),
                     probe.at("key_repeats").get<int32_t>());
    mixer.delta_net.sigmoid_gate = probe.contains("sigmoid_gate");
    mixer.run(rig);
    if (batch.kind == RowKind::prompt || batch.rows == 1) return;
    // A verification holds its rows back, and its replay gives the state those that were accepted.
    for (BatchSpan& span : rig.batch_spans()) span.held_back = span.rows;
    mixer.run(rig);
    for (BatchSpan& span : rig.batch_spans()) span.held_back = span.rows / 2;
    mixer.delta_net.output = {};
    rig.add(mixer.delta_net);
    rig.watch("the replayed states", mixer.delta_net.states, DeltaMixer::state_floats, mixer.heads);
    rig.run();
}

void try_mamba2(Rig& rig, const Json& probe, const RowCase& batch) {
    // One sequence goes on from its state, and with room for it another starts here.
    std::vector<SpanCase> spans{{batch.rows, 5}};
    if (batch.rows > 6) spans = {{2, 0}, {batch.rows - 2, 5}};
    rig.set_batch(batch.kind, spans, batch.padding);
    hold_back_header(rig, batch);
    MambaMixer mixer(rig, {.heads = 4, .head_size = probe.at("width"), .groups = 2},
                     static_cast<int32_t>(spans.size()));
    mixer.run(rig);
    if (batch.kind == RowKind::prompt) return;
    for (BatchSpan& span : rig.batch_spans()) span.held_back = span.rows;
    mixer.run(rig);
    for (BatchSpan& span : rig.batch_spans()) span.held_back = span.rows / 2;
    mixer.replay(rig);
}

// Sampling.

void try_sample(Rig& rig, const Json& probe, const RowCase& batch) {
    const int32_t vocabulary = probe.at("vocabulary");
    std::vector<int32_t> outputs(batch.rows);
    std::iota(outputs.begin(), outputs.end(), 0);
    rig.set_batch(batch.kind, {{batch.rows}}, batch.padding, outputs);
    std::vector<LogitAdjustment> adjustments;
    for (int32_t token = 0; token < vocabulary; token += 3) adjustments.push_back({token, token % 2, 2});
    const auto adjusted = static_cast<int32_t>(adjustments.size());
    const std::vector<SampleRequest> requests{{.seed = 1, .temperature = 4, .top_k = 20, .top_p = 0.95F},
                                              {},
                                              {.seed = 2, .temperature = 1},
                                              {.seed = 3, .temperature = 4, .min_p = 0.1F},
                                              {.repeat_penalty = 1.5F, .presence_penalty = 1, .adjustments = adjusted},
                                              {.mask = 0}};
    const op::Sample sample{plain_rows(rig, vocabulary, 3),
                            vocabulary,
                            rig.upload(requests),
                            rig.upload(adjustments),
                            rig.upload(std::vector<uint32_t>(ceil_div(vocabulary, 32), 0x10101010)),
                            rig.plain(1)};
    rig.add(sample);
    rig.run();
    const std::vector<int32_t> tokens = rig.download<int32_t>(sample.tokens, batch.rows);
    rig.results.push_back({"the token", 1, {tokens.begin(), tokens.end()}});
}

using Work = ProbeScenario::Work;

// A product rounds four times, and an activation about doubles its gate's error, as in scenarios.cpp. normed_input and
// a next norm each round twice more.
constexpr auto probe_scenarios = std::to_array<ProbeScenario>({
    {"Embed", Work::rows, try_embed, 2},
    {"Project", Work::product, try_project, 6},
    {"GateUp", Work::product, try_gate_up, 18},
    {"ProjectAdd", Work::product, try_project_add, 6},
    {"Head", Work::head, try_head, 6},
    {"Route", Work::product, try_route, 6},
    {"Experts", Work::product, try_experts, 26},
    {"Attention", Work::attention, try_attention, 7},
    {"SelectBlocks", Work::attention, try_select_blocks, BlockIndexer::roundings},
    {"DeltaNet", Work::delta_net, try_delta_net, 10},
    {"Mamba2", Work::delta_net, try_mamba2, MambaMixer::roundings},
    {"Sample", Work::sample, try_sample, 0},
});

}  // namespace

TensorType type_named(const Json& name) {
    const auto* found = std::ranges::find(tensor_types, name.get<std::string>(), &TensorTypeInfo::name);
    if (found == tensor_types.end()) fail("there is no type {}", dump(name));
    return found->type;
}

const ProbeScenario& scenario_for(const Json& probe) {
    const std::string operation = probe.at("operation");
    for (const auto scenarios :
         {std::span<const ProbeScenario>(probe_scenarios), row_scenarios(), draft_scenarios(), stream_scenarios()}) {
        const auto found = std::ranges::find(scenarios, operation, &ProbeScenario::operation);
        if (found != scenarios.end()) return *found;
    }
    fail("there is no check of {}", operation);
}

}  // namespace quern::doctor
