// Describes operations as probes. An operation without a description here does not compile.

#include "doctor/probes.h"

#include <nlohmann/json.hpp>
#include <set>

namespace quern::doctor {
namespace {

std::string_view type_of(const Matrix& matrix) {
    return type_info(matrix.type).name;
}

/// Only what is present is named, which keeps a probe short.
Json with(Json probe, std::initializer_list<std::pair<const char*, bool>> features) {
    for (const auto& [name, present] : features) {
        if (present) probe[name] = true;
    }
    return probe;
}

bool has(Address operand) {
    return static_cast<bool>(operand);
}

Json with_ending(Json probe, const op::Residual& residual) {
    return with(std::move(probe), {{"next_norm", has(residual.next_norm.weight)},
                                   {"post_norm", has(residual.post_norm.weight)},
                                   {"scaled", residual.scale != 1}});
}

Json product(const char* operation, const Matrix& matrix) {
    return with({{"operation", operation},
                 {"types", Json::array({type_of(matrix)})},
                 {"columns", matrix.columns},
                 {"rows", shrunk(matrix.rows)}},
                {{"on_host", matrix.on_host}});
}

Json row_operation(const char* operation, int32_t width) {
    return {{"operation", operation}, {"width", width}};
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
    return product("Head", op.matrix);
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
    return with_ending(probe, op.residual);
}

Json probe_of(const op::Attention& op) {
    const Json rope{
        {"channels", op.rope.channels}, {"adjacent_pairs", op.rope.adjacent_pairs}, {"sections", op.rope.sections}};
    return with({{"operation", "Attention"},
                 {"key_type", type_info(op.cache.key_type).name},
                 {"value_type", type_info(op.cache.value_type).name},
                 {"head_size", op.cache.head_size},
                 {"group", op.heads / op.cache.heads},
                 {"rope", rope}},
                {{"gated", op.gated},
                 {"bias", has(op.bias)},
                 {"query_norm", has(op.query_norm.weight)},
                 {"key_norm", has(op.key_norm.weight)},
                 {"soft_cap", op.soft_cap > 0},
                 {"window", op.window > 0},
                 {"sees_whole_span", op.sees_whole_span},
                 {"sinks", has(op.sinks)}});
}

Json probe_of(const op::DeltaNet& op) {
    return {{"operation", "DeltaNet"}, {"group", op.value_heads / op.key_heads}, {"key_repeats", op.key_repeats}};
}

Json probe_of(const op::Sample& op) {
    return {{"operation", "Sample"}, {"vocabulary", op.vocabulary}};
}

Json probe_of(const op::Norm& op) {
    return with_ending(row_operation("Norm", op.residual.normed.width), op.residual);
}

Json probe_of(const op::Reduce& op) {
    Json probe = with_ending(row_operation("Reduce", op.residual.normed.width), op.residual);
    probe["parts"] = op.count;
    return probe;
}

Json probe_of(const op::LayerNorm& op) {
    return with(row_operation("LayerNorm", op.output.width), {{"shift", has(op.shift)}, {"norm", has(op.norm.weight)}});
}

Json probe_of(const op::Activate& op) {
    Json probe = with(row_operation("Activate", shrunk(op.output.width)), {{"bias", has(op.bias)}});
    probe["activation"] = op.activation;
    return probe;
}

Json probe_of(const op::JoinHidden& op) {
    return row_operation("JoinHidden", op.output.width / 2);
}

Json probe_of(const op::Carry& op) {
    return row_operation("Carry", op.width);
}

Json probe_of(const op::Clear& op) {
    return row_operation("Clear", op.width);
}

Json probe_of(const op::Pack& op) {
    return row_operation("Pack", op.packed.width);
}

/// Every check reads its results through this operation, and Pack's does nothing else.
Json probe_of(const op::Unpack& op) {
    return row_operation("Pack", op.packed.width);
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
        Json probe;
        operation.visit([&](const auto& typed) { probe = probe_of(typed); });
        const size_t before = covered.size();
        for (std::string& one : coverage_of(probe)) covered.insert(std::move(one));
        if (covered.size() == before) continue;
        if (prompt_rows < most_checked_rows) probe["most_rows"] = prompt_rows;
        probes.push_back(std::move(probe));
    }
    return probes;
}

}  // namespace quern::doctor
