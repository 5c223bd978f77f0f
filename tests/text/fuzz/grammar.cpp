#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/automaton.h"
#include "text/grammar/reply_grammar.h"
#include "text/schema/regex.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    using namespace quern;
    const std::string_view text(reinterpret_cast<const char*>(data), size);
    try {
        if (text.starts_with('^')) {
            schema::search_regex(text).matches("aé1");
            return 0;
        }
        const Json given = text.starts_with('{')        ? parse_json(text, "")
                           : text.starts_with("start:") ? Json{{"properties", {{"a", {{schema::lark_keyword, text}}}}}}
                                                        : Json();
        const Json tools = Json::array({{{"function", {{"name", "f"}, {"parameters", given}}}}});
        const auto reply = grammar::ReplyGrammar::make(
            given.is_null() ? ReplyRules{.gbnf = std::string(text)}
                            : ReplyRules{.schema = &given, .tools = &tools, .dialect = &dialects::qwen_xml});
        grammar::Automaton automaton(reply->rules());
        grammar::Automaton::Allowance allowance = 100'000;
        for (const char* sample : {R"({"a": [1, "é"]})", "<function=f>\n<parameter=a>\n[1]\n</parameter>\n</function>"})
            automaton.next(grammar::Automaton::start, sample, allowance);
    } catch (const Error&) {
        return 0;
    }
    return 0;
}
