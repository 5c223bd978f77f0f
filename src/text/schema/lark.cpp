#include "text/schema/lark.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <span>
#include <vector>

#include "base/ascii.h"
#include "text/schema/dfa.h"
#include "text/utf8.h"

namespace quern::schema {
namespace {

constexpr size_t longest_pattern = 65536;
constexpr int32_t deepest_rule = 48;
/// In lexemes visited and bytes of patterns written.
constexpr size_t most_lark_steps = 4 * longest_pattern;

using Lexemes = std::span<const std::string_view>;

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
        if (depth > deepest_rule || pattern.size() > longest_pattern) throw Unenforceable("it is too large");
        const auto rule = rules_.find(name);
        if (rule == rules_.end() && !common.contains(name)) throw Unenforceable("a rule is not defined");
        pattern += '(';
        if (rule == rules_.end())
            pattern += common.at(name);
        else
            write_body(rule->second, depth, pattern);
        pattern += ')';
    }

    void write_body(Lexemes body, int32_t depth, std::string& pattern) const {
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

    /// Whether the lexeme names a rule that uses itself, or uses one that does.
    bool is_recursive(std::string_view lexeme, int32_t depth = 0) {
        const auto rule = rules_.find(lexeme);
        if (rule == rules_.end()) return false;
        // A rule that is met again before its answer is known lies on a cycle.
        const auto [entry, added] = recursive_.emplace(lexeme, true);
        if (!added) return entry->second;
        if (depth > deepest_rule) throw Unenforceable("it is too large");
        return entry->second = std::ranges::any_of(
                   rule->second, [&](std::string_view used) { return is_recursive(used, depth + 1); });
    }

    Lexemes body_of(std::string_view name) const { return rules_.at(name); }

private:
    std::map<std::string_view, std::vector<std::string_view>> rules_;
    std::map<std::string_view, bool> recursive_;
};

/// Gives each recursive rule, and each group or repetition that holds one, a rule of plain alternatives.
class ProductionWriter {
public:
    explicit ProductionWriter(std::string_view text) : grammar_(text) {}

    Productions write() {
        static constexpr std::string_view start[] = {"start"};
        group(start, 0);
        // Named rules wait in a queue, so that a long chain of them takes no stack.
        while (!pending_.empty()) {
            const std::string_view name = pending_.back();
            pending_.pop_back();
            define(named_.at(name), grammar_.body_of(name), 0);
        }
        return std::move(result_);
    }

private:
    using Symbol = Productions::Symbol;
    using Alternative = Productions::Alternative;

    void spend(size_t steps) {
        if ((steps_ += steps) > most_lark_steps) throw Unenforceable("it is too large");
    }

    Symbol add_rule(std::vector<Alternative> alternatives = {}) {
        result_.rules.push_back(std::move(alternatives));
        return {static_cast<int32_t>(result_.rules.size()) - 1, true};
    }

    Symbol group(Lexemes body, int32_t depth) {
        if (depth > deepest_rule) throw Unenforceable("it is too large");
        const Symbol rule = add_rule();
        define(rule, body, depth);
        return rule;
    }

    void define(Symbol rule, Lexemes body, int32_t depth) {
        spend(body.size());
        std::vector<Alternative> alternatives(1);
        size_t regular_start = 0;
        const auto end_terminal = [&](size_t end) {
            if (end > regular_start)
                alternatives.back().push_back(terminal(body.subspan(regular_start, end - regular_start)));
        };
        for (size_t at = 0, end = 0; at < body.size(); at = end) {
            const Lexemes atom = body.subspan(at, atom_size(body.subspan(at)));
            end = at + atom.size();
            if (atom[0] != "|" &&
                std::ranges::none_of(atom, [&](std::string_view lexeme) { return grammar_.is_recursive(lexeme); }))
                continue;
            end_terminal(at);
            if (atom[0] == "|")
                alternatives.emplace_back();
            else
                alternatives.back().push_back(repeated(symbol_of(atom, depth), body, end));
            regular_start = end;
        }
        end_terminal(body.size());
        result_.rules[rule.index] = std::move(alternatives);
    }

    /// One lexeme, or a group with its brackets.
    static size_t atom_size(Lexemes rest) {
        int32_t open = 0;
        for (size_t i = 0; i < rest.size() && open >= 0; ++i) {
            open += rest[i] == "(" || rest[i] == "[" ? 1 : rest[i] == ")" || rest[i] == "]" ? -1 : 0;
            if (open == 0) return i + 1;
        }
        throw Unenforceable("its brackets do not match");
    }

    Symbol terminal(Lexemes lexemes) {
        std::string pattern = "^(";
        grammar_.write_body(lexemes, 0, pattern);
        spend(pattern.size());
        const auto [entry, added] = terminals_.emplace(pattern + ")$", static_cast<int32_t>(terminals_.size()));
        if (added) result_.patterns.push_back(entry->first);
        return {entry->second};
    }

    Symbol symbol_of(Lexemes atom, int32_t depth) {
        if (atom.size() > 1) {
            const Symbol inner = group(atom.subspan(1, atom.size() - 2), depth + 1);
            return atom[0] == "[" ? add_rule({{}, {inner}}) : inner;
        }
        const auto [entry, added] = named_.try_emplace(atom[0]);
        if (!added) return entry->second;
        pending_.push_back(atom[0]);
        return entry->second = add_rule();
    }

    /// Applies the `?`, `*`, `+` or `~` that may stand at `at`, and moves past it.
    Symbol repeated(Symbol item, Lexemes body, size_t& at) {
        const auto accept = [&](std::string_view sign) {
            const bool seen = at < body.size() && body[at] == sign;
            at += seen ? 1 : 0;
            return seen;
        };
        const auto count = [&] {
            const std::string_view digits = at < body.size() ? body[at++] : "";
            uint16_t value = 0;
            if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
                throw Unenforceable("a count is missing or too large");
            return value;
        };
        if (accept("?")) return add_rule({{}, {item}});
        if (const bool needs_one = accept("+"); needs_one || accept("*")) {
            const Symbol more = add_rule();
            result_.rules[more.index] = {{}, {item, more}};
            return needs_one ? add_rule({{item, more}}) : more;
        }
        if (!accept("~")) return item;
        const int32_t least = count();
        const int32_t most = accept("..") ? count() : least;
        if (most < least) throw Unenforceable("its counts are out of order");
        spend(most);
        Symbol optional = add_rule({Alternative()});
        for (int32_t i = least; i < most; ++i) optional = add_rule({{}, {item, optional}});
        Alternative all(least, item);
        all.push_back(optional);
        return add_rule({all});
    }

    LarkGrammar grammar_;
    Productions result_;
    std::map<std::string_view, Symbol> named_;
    std::map<std::string, int32_t> terminals_;
    std::vector<std::string_view> pending_;
    size_t steps_ = 0;
};

}  // namespace

Productions read_lark(std::string_view grammar) {
    return ProductionWriter(grammar).write();
}

}  // namespace quern::schema
