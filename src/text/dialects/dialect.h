#pragma once

#include <memory>
#include <string_view>

namespace quern {

class CallReader;
class Toolbox;
namespace grammar {
struct CallGrammar;
class SchemaGrammar;
}  // namespace grammar

/// The tags around a model's reasoning.
struct ReasoningTags {
    std::string_view opening;
    std::string_view closing;
    /// What a template writes after the reasoning, with its white space.
    std::string_view ending;
};

/// One way of writing reasoning and tool calls. To add one, write a file in this folder and list it in dialect.cpp.
struct Dialect {
    ReasoningTags reasoning;
    /// The token that opens a call. Empty if there is none, and then a call can only start a reply.
    std::string_view call_opening;
    /// Whether a chat template with this source writes the dialect.
    bool (*is_written_by)(std::string_view source) = nullptr;
    /// The parser and the grammar of calls, which must agree. Both are null in a dialect without calls.
    std::unique_ptr<CallReader> (*call_reader)(Toolbox& tools) = nullptr;
    grammar::CallGrammar (*call_grammar)(grammar::SchemaGrammar& values, Toolbox& tools) = nullptr;
};

namespace dialects {

extern const Dialect plain;        ///< no calls
extern const Dialect qwen_xml;     ///< Qwen3.5 and later, Qwen3-Coder
extern const Dialect hermes_json;  ///< Qwen2.5, Qwen3
extern const Dialect llama_json;   ///< Llama 3.1 and later

const Dialect& of_template(std::string_view source);

}  // namespace dialects
}  // namespace quern
