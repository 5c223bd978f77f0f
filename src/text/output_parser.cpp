#include "text/output_parser.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "text/schema_types.h"
#include "text/utf8_stream.h"

namespace quern {
namespace {

using Kind = OutputEvent::Kind;
constexpr std::string_view white_space = " \t\r\n";

struct Match {
    enum class Result : uint8_t { no, undecided, yes };

    Result result = Result::no;
    size_t size = 0;
    std::string_view captured;

    bool yes() const { return result == Result::yes; }
    bool undecided() const { return result == Result::undecided; }
};

/// In a pattern, a space stands for any white space and * for a name that runs up to the next character. Both are
/// bounded, so that little text is ever held back.
Match match(std::string_view text, std::string_view pattern) {
    constexpr size_t longest_part = 256;
    Match found;
    for (size_t i = 0; i < pattern.size(); ++i) {
        const std::string_view rest = text.substr(found.size, longest_part);
        size_t length = rest.empty() ? rest.npos : 1;
        if (pattern[i] == ' ') length = rest.find_first_not_of(white_space);
        if (pattern[i] == '*') length = rest.find_first_of(std::string{pattern[i + 1], '\n'});
        if (length == rest.npos) return {rest.size() < longest_part ? Match::Result::undecided : Match::Result::no};
        if (pattern[i] == '*') found.captured = rest.substr(0, length);
        if (pattern[i] == '*' ? length == 0 : pattern[i] != ' ' && rest[0] != pattern[i]) return {};
        found.size += length;
    }
    found.result = Match::Result::yes;
    return found;
}

std::string json_string_body(std::string_view text) {
    const std::string quoted = Json(text).dump();
    return quoted.substr(1, quoted.size() - 2);
}

/// The value as its schema reads it. What fits no other type is a string.
Json typed_value(const std::string& text, const SchemaTypes& types) {
    const std::string_view trimmed = trim_white_space(text);
    try {
        Json value = parse_json(trimmed == "True"    ? "true"
                                : trimmed == "False" ? "false"
                                : trimmed == "None"  ? "null"
                                                     : trimmed,
                                "");
        if (!value.is_string() && (types.admits(value) || !types.string)) return value;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then it is a string
    }
    return text;
}

}  // namespace

/// Each state takes what it can from the front of the pending text, and returns false when it needs more.
class OutputParser::Machine {
public:
    Machine(ReasoningStart reasoning, CallFormat format, const Json& tools)
        : format_(tools.empty() ? CallFormat::none : format), tools_(tools) {
        if (reasoning == ReasoningStart::never) state_ = &Machine::before_content;
        if (reasoning == ReasoningStart::open) enter_text(&Machine::reasoning);
    }

    std::vector<OutputEvent> push(std::string_view bytes, bool last) {
        buffer_ += utf8_.push(bytes);
        if (last) buffer_ += utf8_.finish();
        last_ = last;
        rest_ = buffer_;
        while (!rest_.empty() && (this->*state_)()) {
        }
        if (last && state_ == &Machine::json_call) emit(Kind::content, opening_ + value_);
        if (last && state_ == &Machine::content && !called_) emit(Kind::content, held_space_);
        buffer_.erase(0, buffer_.size() - rest_.size());
        return std::exchange(events_, {});
    }

private:
    using State = bool (Machine::*)();

    Match sees(std::string_view pattern) const {
        const Match found = match(rest_, pattern);
        return last_ && found.undecided() ? Match{} : found;
    }

    std::string_view take(size_t size) {
        const std::string_view taken = rest_.substr(0, size);
        rest_.remove_prefix(taken.size());
        return taken;
    }

    bool go(State state, size_t consumed = 0) {
        take(consumed);
        state_ = state;
        return true;
    }

    bool enter_text(State state, size_t consumed = 0) {
        skips_space_ = true;
        held_space_.clear();
        return go(state, consumed);
    }

    void emit(Kind kind, std::string_view text) {
        const bool joins = kind != Kind::call_start && kind != Kind::call_end;
        if (joins && text.empty()) return;
        if (!joins || events_.empty() || events_.back().kind != kind) events_.push_back({kind});
        events_.back().text += text;
    }

    /// White space at the end waits, since a tag may follow it.
    void emit_text(Kind kind, std::string_view text) {
        if (skips_space_) text.remove_prefix(std::min(text.size(), text.find_first_not_of(white_space)));
        skips_space_ = skips_space_ && text.empty();
        const bool holds = kind == Kind::reasoning || format_ != CallFormat::none;
        const size_t solid = holds ? text.find_last_not_of(white_space) + 1 : text.size();
        if (solid > 0) emit(kind, std::exchange(held_space_, {}).append(text.substr(0, solid)));
        held_space_ += text.substr(solid);
    }

    bool before_reasoning() {
        const Match opening = sees(" <think>");
        if (opening.undecided()) return false;
        return opening.yes() ? enter_text(&Machine::reasoning, opening.size) : go(&Machine::before_content);
    }

    bool reasoning() {
        const Match closing = sees("</think>");
        const Match call = tagged() ? sees("<tool_call>") : Match{};
        if (closing.yes() || call.yes()) return enter_text(&Machine::before_content, closing.size);
        if (closing.undecided() || call.undecided()) return false;
        emit_text(Kind::reasoning, take(rest_.find('<', 1)));
        return true;
    }

    bool before_content() {
        const auto progressed = format_ == CallFormat::bare_json ? try_call(called_ ? " ;" : "") : std::nullopt;
        return progressed ? *progressed : go(&Machine::content);
    }

    bool tagged() const { return format_ == CallFormat::qwen_xml || format_ == CallFormat::tagged_json; }

    bool content() {
        if (tagged()) {
            if (const auto progressed = try_call("<tool_call>")) return *progressed;
        }
        emit_text(Kind::content, take(rest_.find('<', 1)));
        return true;
    }

    /// Empty if no call starts here.
    std::optional<bool> try_call(const std::string& opening) {
        const Match xml = tagged() ? sees(opening + " <function=*>") : Match{};
        const Match arguments = sees(opening + R"( { "name" : "*" , "arguments" : {)");
        const Match parameters = sees(opening + R"( { "name" : "*" , "parameters" : {)");
        const Match other = sees(opening + " {");
        if (xml.undecided() || arguments.undecided() || parameters.undecided()) return false;
        const Match& named = xml.yes() ? xml : arguments.yes() ? arguments : parameters;
        depth_ = 0;
        in_string_ = escaped_ = false;
        // Without a tag, only a tool's name tells a call from an answer in JSON.
        if (named.yes() && (tagged() || tool_parameters(tools_, named.captured) != nullptr)) {
            start_call(named.captured);
            if (xml.yes()) emit(Kind::call_arguments, "{");
            return xml.yes() ? go(&Machine::between_parameters, xml.size)
                             : go(&Machine::json_arguments, named.size - 1);
        }
        if (!other.yes() || !tagged()) return std::nullopt;
        opening_ = held_space_ + std::string(rest_.substr(0, other.size - 1));
        value_.clear();
        return go(&Machine::json_call, other.size - 1);
    }

    void start_call(std::string_view name) {
        emit(Kind::call_start, trim_white_space(name));
        parameters_ = tool_parameters(tools_, trim_white_space(name));
        called_ = first_parameter_ = true;
    }

    bool between_parameters() {
        const Match parameter = sees("<parameter=*>");
        const Match closing = sees("</function>");
        const Match early_closing = sees("</tool_call>");
        if (closing.yes() || early_closing.yes()) {
            emit(Kind::call_arguments, "}");
            emit(Kind::call_end, "");
            return go(&Machine::after_call, closing.size);
        }
        if (parameter.undecided() || closing.undecided() || early_closing.undecided()) return false;
        if (!parameter.yes()) return go(state_, 1);
        const std::string name(trim_white_space(parameter.captured));
        const bool declared = parameters_ != nullptr && parameters_->contains("properties") &&
                              (*parameters_)["properties"].contains(name);
        types_ = declared ? SchemaTypes::of((*parameters_)["properties"][name], *parameters_) : SchemaTypes{};
        streams_ = types_.string && !types_.any_but_string();
        emit(Kind::call_arguments, (std::exchange(first_parameter_, false) ? "\"" : ",\"") + json_string_body(name) +
                                       (streams_ ? "\":\"" : "\":"));
        value_.clear();
        return go(&Machine::before_value, parameter.size);
    }

    bool before_value() { return go(&Machine::parameter_value, rest_.starts_with('\n') ? 1 : 0); }

    /// A value may hold the closing tag itself, so that tag counts only where the call goes on after it.
    bool parameter_value() {
        const std::string closing = rest_.starts_with('\n') ? "\n</parameter>" : "</parameter>";
        for (const char* next : {" <parameter=", " </function>", " </tool_call>"}) {
            const Match found = match(rest_, closing + next);
            if (found.undecided()) return false;
            if (!found.yes()) continue;
            emit(Kind::call_arguments, streams_ ? "\"" : typed_value(value_, types_).dump());
            return go(&Machine::between_parameters, closing.size());
        }
        const std::string_view part = take(rest_.find_first_of("\n<", 1));
        if (streams_) emit(Kind::call_arguments, json_string_body(part));
        if (!streams_) value_ += part;
        return true;
    }

    /// Takes text up to the end of the JSON object that it is in.
    std::string_view take_object() {
        size_t size = 0;
        do {
            const char letter = rest_[size++];
            if (letter == '"' && !escaped_) in_string_ = !in_string_;
            escaped_ = in_string_ && !escaped_ && letter == '\\';
            if (!in_string_) depth_ += letter == '{' ? 1 : letter == '}' ? -1 : 0;
        } while (depth_ > 0 && size < rest_.size());
        return take(size);
    }

    bool json_arguments() {
        emit(Kind::call_arguments, take_object());
        if (depth_ > 0) return true;
        emit(Kind::call_end, "");
        return go(&Machine::after_arguments);
    }

    bool after_arguments() {
        const Match closing = sees(" }");
        return !closing.undecided() && go(&Machine::after_call, closing.size);
    }

    /// A call with its members in an unusual order cannot be streamed.
    bool json_call() {
        value_ += take_object();
        if (depth_ > 0) return true;
        const Json call = typed_value(value_, {});
        if (!call.contains("name") || !call["name"].is_string()) {
            held_space_.clear();
            emit_text(Kind::content, opening_ + value_);
            return go(&Machine::content);
        }
        start_call(call["name"].get<std::string>());
        const Json arguments = call.value("arguments", call.value("parameters", Json::object()));
        emit(Kind::call_arguments, arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
        emit(Kind::call_end, "");
        return go(&Machine::after_call);
    }

    bool after_call() {
        const Match closing = match(rest_, " </tool_call>");
        return !closing.undecided() && enter_text(&Machine::before_content, closing.size);
    }

    CallFormat format_;
    Json tools_;
    State state_ = &Machine::before_reasoning;
    Utf8Stream utf8_;
    std::string buffer_;
    std::string_view rest_;
    bool last_ = false;
    std::vector<OutputEvent> events_;

    bool skips_space_ = false;
    std::string held_space_;
    bool called_ = false;
    const Json* parameters_ = nullptr;
    bool first_parameter_ = true;
    SchemaTypes types_;
    bool streams_ = false;
    std::string opening_;
    std::string value_;
    int32_t depth_ = 0;
    bool in_string_ = false;
    bool escaped_ = false;
};

OutputParser::OutputParser(ReasoningStart reasoning, CallFormat format, const Json& tools)
    : machine_(std::make_unique<Machine>(reasoning, format, tools)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

std::vector<OutputEvent> OutputParser::push(std::string_view bytes) {
    return machine_->push(bytes, false);
}

std::vector<OutputEvent> OutputParser::finish() {
    return machine_->push({}, true);
}

}  // namespace quern
