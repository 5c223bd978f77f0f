#include "text/dialects/json_call.h"

#include <nlohmann/json.hpp>

#include "text/grammar/free_text.h"
#include "text/grammar/schema_grammar.h"

namespace quern::dialects {
namespace {

constexpr std::string_view before_name = R"({ "name" : )";
constexpr std::string_view after_name[] = {R"( , "arguments" : {)", R"( , "parameters" : {)"};

}  // namespace

size_t ObjectEnd::advance(std::string_view bytes) {
    size_t size = 0;
    while (size < bytes.size()) {
        const char letter = bytes[size++];
        if (letter == '"' && !escaped_) in_string_ = !in_string_;
        escaped_ = in_string_ && !escaped_ && letter == '\\';
        if (in_string_) continue;
        depth_ += letter == '{' ? 1 : letter == '}' ? -1 : 0;
        met_tag_ |= letter == '<';
        if (depth_ == 0 || letter == '<') break;
    }
    return size;
}

std::vector<std::string> json_call_heads(const std::string& quoted_name) {
    std::vector<std::string> heads;
    for (const std::string_view after : after_name)
        heads.push_back(std::string(before_name).append(quoted_name).append(after));
    return heads;
}

Match JsonCallReader::sees_head(const Scanner& scanner, const std::string& opening) {
    for (const std::string& head : json_call_heads("\"*\"")) {
        if (const Match found = scanner.sees(opening + head); found.result != Match::Result::no) return found;
    }
    return {};
}

void JsonCallReader::start(Scanner& scanner, const Match& head) {
    scanner.emit(OutputEvent::Kind::call_start, head.captured);
    scanner.take(head.size - 1);
    phase_ = Phase::arguments;
    arguments_end_ = {};
}

CallReader::Progress JsonCallReader::read(Scanner& scanner) {
    if (phase_ == Phase::arguments) {
        scanner.emit(OutputEvent::Kind::call_arguments, scanner.take(arguments_end_.advance(scanner.rest())));
        if (!arguments_end_.is_reached()) return Progress::advanced;
        scanner.emit(OutputEvent::Kind::call_end);
        phase_ = Phase::last_brace;
        return Progress::advanced;
    }
    // A model may leave out either.
    const Match found = scanner.match(phase_ == Phase::last_brace ? " }" : std::string_view(closing_));
    if (found.undecided()) return Progress::waits;
    scanner.take(found.size);
    return std::exchange(phase_, Phase::closing) == Phase::closing ? Progress::ended : Progress::advanced;
}

grammar::Sequence json_calls(grammar::SchemaGrammar& values, Toolbox& tools) {
    using namespace grammar;
    Rules& rules = values.rules();
    const Sequence key = rules.any_of({spaced(rules, after_name[0]), spaced(rules, after_name[1])});
    std::vector<Sequence> calls;
    for (const std::string& name : tools.names()) {
        std::vector<Sequence> arguments;
        for (const schema::Shape& shape : tools.find(name)->shapes) arguments.push_back(values.rest_of_object(shape));
        calls.push_back(text(dump(name)) + key + rules.any_of(arguments));
    }
    return spaced(rules, before_name) + rules.any_of(calls) + spaced(rules, " }");
}

}  // namespace quern::dialects
