// Describes operations as probes. An operation without a description here or in its kind's file does not compile.

#include "doctor/probes.h"

#include <nlohmann/json.hpp>
#include <set>

#include "doctor/probe_parts.h"

namespace quern::doctor {
namespace {

std::string_view type_of(const Matrix& matrix) {
    return type_info(matrix.type).name;
}

Json product(const char* operation, const Matrix& matrix) {
    return with({{"operation", operation},
                 {"types", Json::array({type_of(matrix)})},
                 {"columns", matrix.columns},
                 {"rows", shrunk(matrix.rows)}},
                {{"on_host", matrix.on_host}});
}

Json probe_of(const op::Embed& op) {
    return product("Embed", op.table);
}

Json probe_of(const op::Project& op) {
    Json probe = product("Project", op.matrices[0]);
    probe["types"] = probe["rows"] = Json::array();
    for (const Matrix& matrix : std::span(op.matrices, op.count)) {
        probe["types"].push_back(type_of(matrix));
        probe["rows"].push_back(shrunk(matrix.rows));
    }
    return probe;
}

Json probe_of(const op::GateUp& op) {
    Json probe = with(product("GateUp", op.up.matrix), {{"bias", has(op.up.bias)}});
    if (is_gated(op.activation)) probe["types"].push_back(type_of(op.gate.matrix));
    probe["activation"] = op.activation;
    return probe;
}

Json probe_of(const op::ProjectAdd& op) {
    return with_ending(with(product("ProjectAdd", op.linear.matrix), {{"bias", has(op.linear.bias)}}), op.residual);
}

Json probe_of(const op::Head& op) {
    return with(product("Head", op.matrix), {{"no_norm", !op.norm.weight}});
}

Json probe_of(const op::Route& op) {
    const op::Router& router = op.router;
    Json probe{{"operation", "Route"},
               {"types", Json::array({type_of(router.linear.matrix)})},
               {"experts", router.experts()},
               {"used", router.used},
               {"scoring", router.scoring}};
    if (router.shared_gate.data) probe["types"].push_back(type_of(router.shared_gate));
    return with(probe, {{"bias", has(router.linear.bias)},
                        {"selection_bias", has(router.selection_bias)},
                        {"renormalises", router.renormalises},
                        {"expert_scales", has(router.expert_scales)}});
}

/// Its types are those of the routed experts' up, gate and down, and then the shared one's, where each is present.
Json probe_of(const op::Experts& op) {
    Json probe{{"operation", "Experts"}, {"types", Json::array()}, {"width", shrunk(op.input.width)}};
    for (const auto& [name, network] : {std::pair("routed", op.routed), std::pair("shared", op.shared)}) {
        if (!network.present()) continue;
        probe["types"].push_back(type_of(network.up.matrix));
        if (is_gated(network.activation)) probe["types"].push_back(type_of(network.gate.matrix));
        probe["types"].push_back(type_of(network.down.matrix));
        probe[name] = with({{"inner", shrunk(network.inner())}, {"activation", network.activation}},
                           {{"bias", has(network.down.bias)}, {"on_host", network.down.matrix.on_host}});
    }
    return with_ending(with(probe, {{"cached", op.cache.slots > 0}}), op.residual);
}

Json description_of(const op::Rope& rope) {
    return {{"channels", rope.channels}, {"adjacent_pairs", rope.adjacent_pairs}, {"sections", rope.sections}};
}

Json probe_of(const op::SelectBlocks& op) {
    return with({{"operation", "SelectBlocks"}, {"blocks", op.selection.count}, {"rope", description_of(op.rope)}},
                {{"rope_magnitude", op.rope.magnitude != 1}});
}

Json probe_of(const op::Attention& op) {
    return with({{"operation", "Attention"},
                 {"key_type", type_info(op.cache.key_type).name},
                 {"value_type", type_info(op.cache.value_type).name},
                 {"head_size", op.cache.head_size},
                 {"group", op.heads / op.cache.heads},
                 {"rope", description_of(op.rope)}},
                {{"gated", op.gated},
                 {"bias", has(op.bias)},
                 {"query_norm", has(op.query_norm.weight)},
                 {"key_norm", has(op.key_norm.weight)},
                 {"soft_cap", op.soft_cap > 0},
                 {"window", op.window > 0},
                 {"sees_whole_span", op.sees_whole_span},
                 {"sinks", has(op.sinks)},
                 {"values_from_keys", op.kv_source == op::KvSource::keys},
                 {"shared_cache", !op.stores()},
                 {"value_norm", op.value_epsilon > 0},
                 {"gates_last", op.gates_last},
                 {"rope_magnitude", op.rope.magnitude != 1},
                 {"selected", op.selection.count > 0},
                 {"f16_copy", has(op.f16_copy.pages)}});
}

Json probe_of(const op::DeltaNet& op) {
    return with({{"operation", "DeltaNet"}, {"group", op.value_heads / op.key_heads}, {"key_repeats", op.key_repeats}},
                {{"sigmoid_gate", op.sigmoid_gate}});
}

Json probe_of(const op::Mamba2& op) {
    return {{"operation", "Mamba2"}, {"width", op.head_size}};
}

Json probe_of(const op::Sample& op) {
    return {{"operation", "Sample"}, {"vocabulary", op.vocabulary}};
}

/// What a probe shows to work: its operation with each of its weight types. A file may mix ten types in a hundred ways,
/// and trying every mix would take minutes.
std::vector<std::string> coverage_of(Json probe) {
    const Json types = probe.value("types", Json::array({""}));
    const bool joins_equals = probe["operation"] == "Project";
    probe.erase("types");
    probe.erase("rows");
    std::vector<std::string> covered;
    for (size_t i = 0; i < types.size(); ++i) covered.push_back(dump({probe, types[i], joins_equals ? 0 : i}));
    return covered;
}

}  // namespace

std::vector<Json> probes_of(std::span<const Operation> operations, int32_t prompt_rows) {
    std::vector<Json> probes;
    std::set<std::string> covered;
    for (const Operation& operation : operations) {
        Json probe = operation.visit([&](const auto& typed) { return probe_of(typed); });
        const size_t before = covered.size();
        for (std::string& one : coverage_of(probe)) covered.insert(std::move(one));
        if (covered.size() == before) continue;
        if (prompt_rows < most_checked_rows) probe["most_rows"] = prompt_rows;
        probes.push_back(std::move(probe));
    }
    return probes;
}

}  // namespace quern::doctor
