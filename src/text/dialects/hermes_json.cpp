// <tool_call>
// {"name": "read_file", "arguments": {"path": "a.txt"}}
// </tool_call>

#include <nlohmann/json.hpp>

#include "text/dialects/json_call.h"
#include "text/dialects/think.h"
#include "text/grammar/free_text.h"
#include "text/grammar/schema_grammar.h"

namespace quern::dialects {
namespace hermes {
namespace {

constexpr std::string_view opening = "<tool_call>";
constexpr std::string_view closing = "</tool_call>";

class Reader final : public JsonCallReader {
public:
    Reader() : JsonCallReader(" " + std::string(closing)) {}

    Match::Result open(Scanner& scanner, Place /*place*/) override {
        const Match brace = scanner.sees(opening_and_gap_ + "{");
        if (!brace.yes()) return brace.result;
        const Match head = sees_head(scanner, opening_and_gap_);
        if (head.yes()) start(scanner, head);
        return head.result != Match::Result::no ? head.result : open_whole(scanner, brace.size - 1);
    }

private:
    /// A call with its members in another order cannot be streamed.
    Match::Result open_whole(Scanner& scanner, size_t offset) {
        scanned_ += object_end_.advance(scanner.rest().substr(offset + scanned_));
        if (!object_end_.is_reached() && !object_end_.has_met_tag() && !scanner.is_last())
            return Match::Result::undecided;
        object_end_ = {};
        const size_t size = std::exchange(scanned_, 0);
        Json call;
        try {
            call = parse_json(scanner.rest().substr(offset, size), "");
        } catch (const Error&) {
            return Match::Result::no;
        }
        if (!schema::keyword(call, "name").is_string()) return Match::Result::no;
        const Json arguments = call.value("arguments", call.value("parameters", Json::object()));
        scanner.emit(OutputEvent::Kind::call_start, call["name"].get<std::string>());
        scanner.emit(OutputEvent::Kind::call_arguments,
                     arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
        scanner.emit(OutputEvent::Kind::call_end);
        scanner.take(offset + size);
        expect_closing();
        return Match::Result::yes;
    }

    const std::string opening_and_gap_ = std::string(opening) + " ";
    ObjectEnd object_end_;
    size_t scanned_ = 0;
};

grammar::CallGrammar call_grammar(grammar::SchemaGrammar& values, Toolbox& tools) {
    using namespace grammar;
    Rules& rules = values.rules();
    const std::string tag(opening);
    return {.anywhere = rules.any_of(
                {spaced(rules, tag + " ") + json_calls(values, tools) + spaced(rules, " " + std::string(closing))}),
            .at_start = rules.any_of({}),
            .separator = text("\n"),
            .openings = {tag + "\n", tag + " {", tag + " <"}};
}

}  // namespace
}  // namespace hermes

const Dialect hermes_json{
    .reasoning = think_tags,
    .call_opening = hermes::opening,
    .is_written_by = [](std::string_view source) { return source.find(hermes::opening) != source.npos; },
    .call_reader = [](Toolbox& /*tools*/) -> std::unique_ptr<CallReader> { return std::make_unique<hermes::Reader>(); },
    .call_grammar = hermes::call_grammar};

}  // namespace quern::dialects
