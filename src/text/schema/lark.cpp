#include "text/schema/lark.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include "base/ascii.h"
#include "text/schema/dfa.h"
#include "text/utf8.h"

namespace quern::schema {
namespace {

constexpr size_t longest_pattern = 65536;
/// Also what ends a recursive rule.
constexpr int32_t deepest_rule = 48;

bool is_name_letter(char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

/// The size of the name, quoted text or single sign with which the line starts.
size_t lexeme_size(std::string_view line) {
    if (is_name_letter(line[0])) return std::find_if_not(line.begin(), line.end(), is_name_letter) - line.begin();
    if (line.starts_with("->") || line.starts_with("..")) return 2;
    if (line[0] != '"' && line[0] != '/') return 1;
    for (size_t at = 1; at < line.size(); at += line[at] == '\\' ? 2 : 1) {
        if (line[at] != line[0]) continue;
        if (at + 1 < line.size() && is_name_letter(line[at + 1])) throw Unenforceable("a literal has flags");
        return at + 1;
    }
    throw Unenforceable("a literal is not closed");
}

std::vector<std::string_view> lexemes_of(std::string_view line) {
    std::vector<std::string_view> lexemes;
    while (!(line = trim_white_space(line)).empty() && !line.starts_with("//") && !line.starts_with('#')) {
        lexemes.push_back(line.substr(0, lexeme_size(line)));
        line.remove_prefix(lexemes.back().size());
    }
    return lexemes;
}

/// A string's escapes mean the same in a regular expression.
std::string escaped_literal(std::string_view quoted) {
    std::string pattern;
    for (size_t at = 1; at + 1 < quoted.size(); ++at) {
        if (std::ispunct(static_cast<unsigned char>(quoted[at])) != 0) pattern += '\\';
        pattern += quoted[quoted[at] == '\\' ? ++at : at];
    }
    return pattern;
}

class LarkGrammar {
public:
    explicit LarkGrammar(std::string_view text) {
        if (text.starts_with(utf8::byte_order_mark)) text.remove_prefix(utf8::byte_order_mark.size());
        std::vector<std::string_view>* body = nullptr;
        while (!text.empty()) {
            const size_t end = std::min(text.find('\n'), text.size() - 1) + 1;
            const std::vector<std::string_view> line = lexemes_of(text.substr(0, end));
            text.remove_prefix(end);
            if (line.empty() || (line.size() > 2 && line[0] == "%" && line[1] == "import" && line[2] == "common"))
                continue;
            auto first = line.begin();
            if (line[0] != "|") {
                first = std::find(line.begin(), line.end(), ":");
                const auto name = line.begin() + (line[0] == "?" || line[0] == "!" ? 1 : 0);
                body = first != line.end() && line[0] != "%" ? &rules_[*name] : nullptr;
                if (body != nullptr) ++first;
            }
            if (body == nullptr) throw Unenforceable("a line is no rule");
            // An alias only names a tree. Without them, each step of writing a rule adds to the pattern's limited size.
            for (auto lexeme = first; lexeme != line.end(); ++lexeme) {
                if (*lexeme != "->" && (lexeme == first || lexeme[-1] != "->")) body->push_back(*lexeme);
            }
        }
    }

    /// Appends the rule, with those that it uses written out.
    void write(std::string_view name, int32_t depth, std::string& pattern) const {
        static const std::map<std::string_view, std::string_view> common{
            {"CR", R"(\r)"},
            {"LF", R"(\n)"},
            {"NEWLINE", R"((\r?\n)+)"},
            {"DIGIT", R"(\d)"},
            {"INT", R"(\d+)"},
            {"SIGNED_INT", R"([+-]?\d+)"},
            {"LETTER", "[a-zA-Z]"},
            {"WORD", "[a-zA-Z]+"},
            {"CNAME", R"([a-zA-Z_]\w*)"},
            {"WS", R"([ \t\f\r\n]+)"},
            {"WS_INLINE", R"([ \t]+)"},
            {"NUMBER", R"((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?)"}};
        if (depth > deepest_rule || pattern.size() > longest_pattern)
            throw Unenforceable("it is recursive or too large");
        const auto rule = rules_.find(name);
        if (rule == rules_.end() && !common.contains(name)) throw Unenforceable("a rule is not defined");
        pattern += '(';
        if (rule == rules_.end())
            pattern += common.at(name);
        else
            write_body(rule->second, depth, pattern);
        pattern += ')';
    }

private:
    void write_body(const std::vector<std::string_view>& body, int32_t depth, std::string& pattern) const {
        for (size_t i = 0; i < body.size(); ++i) {
            const std::string_view lexeme = body[i];
            const bool starts_range = i + 2 < body.size() && body[i + 1] == "..";
            if (lexeme == "~" && i + 1 < body.size()) {
                pattern.append("{").append(body[++i]);
                if (i + 2 < body.size() && body[i + 1] == "..") pattern.append(",").append(body[i += 2]);
                pattern += '}';
            } else if (lexeme[0] == '"' && starts_range) {
                pattern += "[" + escaped_literal(lexeme) + "-" + escaped_literal(body[i += 2]) + "]";
            } else if (lexeme[0] == '"') {
                pattern += "(" + escaped_literal(lexeme) + ")";
            } else if (lexeme[0] == '/') {
                pattern.append("(").append(lexeme.substr(1, lexeme.size() - 2)).append(")");
            } else if (is_name_letter(lexeme[0])) {
                write(lexeme, depth + 1, pattern);
            } else if (lexeme == "[" || lexeme == "]") {
                pattern += lexeme == "[" ? "((" : ")?)";
            } else if (lexeme.find_first_of("()|*+?") == 0) {
                pattern += lexeme;
            } else {
                throw Unenforceable("it has a sign that is not supported");
            }
        }
    }

    std::map<std::string_view, std::vector<std::string_view>> rules_;
};

}  // namespace

std::string lark_pattern(std::string_view grammar) {
    std::string pattern = "^";
    LarkGrammar(grammar).write("start", 0, pattern);
    return pattern + "$";
}

}  // namespace quern::schema
