// A reply that is {"name": "read_file", "parameters": {"path": "a.txt"}}, with a semicolon between calls.

#include <nlohmann/json.hpp>

#include "text/dialects/json_call.h"
#include "text/dialects/think.h"
#include "text/grammar/free_text.h"
#include "text/grammar/schema_grammar.h"

namespace quern::dialects {
namespace llama {
namespace {

constexpr std::string_view separator = " ; ";

class Reader final : public JsonCallReader {
public:
    explicit Reader(Toolbox& tools) : JsonCallReader(""), tools_(tools) {}

    Match::Result open(Scanner& scanner, Place place) override {
        if (place != Place::start) return Match::Result::no;
        const Match head = sees_head(scanner, called_ ? std::string(separator) : " ");
        if (!head.yes()) return head.result;
        // Without a tag, only a tool's name tells a call from an answer in JSON.
        if (tools_.find(head.captured) == nullptr) return Match::Result::no;
        called_ = true;
        start(scanner, head);
        return Match::Result::yes;
    }

private:
    Toolbox& tools_;
    bool called_ = false;
};

grammar::CallGrammar call_grammar(grammar::SchemaGrammar& values, Toolbox& tools) {
    using namespace grammar;
    Rules& rules = values.rules();
    CallGrammar calls{.anywhere = rules.any_of({}),
                      .at_start = rules.any_of({spaced(rules, " ") + json_calls(values, tools)}),
                      .separator = spaced(rules, separator.substr(0, separator.size() - 1))};
    for (const std::string& name : tools.names()) {
        for (const std::string& head : json_call_heads(dump(name)))
            calls.openings.push_back(std::string(CallGrammar::reply_start) + " " + head);
    }
    return calls;
}

bool is_written_by(std::string_view source) {
    return source.find("<|start_header_id|>") != source.npos && source.find("\"parameters\"") != source.npos;
}

}  // namespace
}  // namespace llama

const Dialect llama_json{
    .reasoning = think_tags,
    .is_written_by = llama::is_written_by,
    .call_reader = [](Toolbox& tools) -> std::unique_ptr<CallReader> { return std::make_unique<llama::Reader>(tools); },
    .call_grammar = llama::call_grammar};

}  // namespace quern::dialects
