#include "text/grammar/reply_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/schema_types.h"

namespace quern::grammar {
namespace {

constexpr std::string_view call_tag = "<tool_call>";

Sequence xml_value(Rules& rules, const Json& schema, const Json& root) {
    const SchemaTypes types = SchemaTypes::of(schema, root);
    const Sequence closing = text("\n</parameter>\n");
    if (!types.string && types.any_but_string()) return add_schema(rules, schema, root) + closing;
    if (!schema.contains("enum")) return rules.until({{"</parameter>", text("\n")}});
    std::vector<Sequence> choices;
    for (const Json& choice : schema["enum"])
        choices.push_back(text(choice.is_string() ? choice.get<std::string>() : choice.dump()));
    return rules.any_of(choices) + closing;
}

/// From just after the opening tag, if the format has one.
Sequence call(Rules& rules, CallFormat format, const std::string& name, const Json& parameters) {
    if (format != CallFormat::qwen_xml) {
        const bool bare = format == CallFormat::bare_json;
        const Json schema = parameters.empty() ? Json{{"type", "object"}} : parameters;
        return text(fmt::format(R"({}{{"name": {}, "{}": )", bare ? "" : "\n", Json(name).dump(),
                                bare ? "parameters" : "arguments")) +
               add_schema(rules, schema, schema) + text(bare ? "}" : "}\n</tool_call>");
    }
    Sequence result = text("\n<function=" + name + ">\n");
    if (parameters.contains("properties")) {
        const Json required = parameters.value("required", Json());
        for (const auto& [key, schema] : parameters["properties"].items()) {
            const Sequence parameter = text("<parameter=" + key + ">\n") + xml_value(rules, schema, parameters);
            result = std::move(result) +
                     rules.repeat(parameter, std::count(required.begin(), required.end(), key) > 0 ? 1 : 0, 1);
        }
    }
    return result + text("</function>\n</tool_call>");
}

Sequence calls(Rules& rules, const ReplyRules& reply) {
    if (reply.call_format == CallFormat::none) fail("this model's template cannot call tools");
    std::vector<Sequence> choices;
    for (const Json& tool : *reply.tools) {
        const std::string name = tool.at("function").at("name");
        if (reply.call_name.empty() || name == reply.call_name)
            choices.push_back(call(rules, reply.call_format, name, *tool_parameters(*reply.tools, name)));
    }
    if (choices.empty()) fail("tool_choice names '{:.100}', which is not among the tools", reply.call_name);
    const Sequence one = rules.any_of(choices);
    const bool several = reply.parallel_calls && reply.call_name.empty() && reply.call_format != CallFormat::bare_json;
    return several ? one + rules.repeat(text("\n") + text(call_tag) + one, 0, unbounded) : one;
}

}  // namespace

std::optional<Rules> reply_grammar(const ReplyRules& reply) {
    const bool must_call = reply.call_required || !reply.call_name.empty();
    const bool has_tools = reply.tools != nullptr && !reply.tools->empty();
    if (must_call && !has_tools) fail("tool_choice asks for a call, but there are no tools");
    if (!must_call && !reply.gbnf && reply.schema == nullptr) return std::nullopt;

    Rules rules;
    std::vector<Sequence> bodies;
    std::vector<std::pair<std::string_view, Sequence>> reasoning_ends;
    if (!must_call)
        bodies.push_back(reply.gbnf ? add_gbnf(rules, *reply.gbnf) : add_schema(rules, *reply.schema, *reply.schema));
    if (has_tools && (must_call || reply.call_format != CallFormat::none)) {
        const Sequence after_tag = calls(rules, reply);
        const bool tagged = reply.call_format != CallFormat::bare_json;
        bodies.push_back(text(tagged ? call_tag : "") + after_tag);
        if (tagged) reasoning_ends.emplace_back(call_tag, after_tag);
    }
    Sequence whole = rules.any_of(bodies);
    if (reply.reasoning != ReasoningStart::never) {
        reasoning_ends.emplace_back("</think>", rules.repeat(text("\n"), 0, 2) + whole);
        const Sequence reasoned = rules.until(reasoning_ends);
        whole = reply.reasoning == ReasoningStart::open ? reasoned : rules.any_of({whole, text("<think>") + reasoned});
    }
    rules.root = whole.front();
    return rules;
}

}  // namespace quern::grammar
