// llama.cpp's grammar notation.

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "base/fail.h"
#include "text/grammar/rules.h"
#include "text/utf8.h"

namespace quern::grammar {
namespace {

constexpr int32_t deepest_nesting = 128;

class Parser {
public:
    Parser(Rules& rules, std::string_view text) : rules_(rules), text_(text) {
        if (text_.starts_with(utf8::byte_order_mark)) at_ = utf8::byte_order_mark.size();
    }

    Sequence whole() {
        const Symbol root = rule_named("root");
        for (skip_space(true); at_ < text_.size(); skip_space(true)) {
            const Symbol rule = rule_named(name());
            skip_space(false);
            if (!accept("::=")) refuse("expected ::=");
            if (rules_.is_defined(rule)) refuse("this rule is defined twice");
            rules_.add(rule, alternatives(0));
            if (at_ < text_.size() && peek() != '\n') refuse("expected the end of the rule");
        }
        for (const auto& [rule_name, rule] : named_) {
            if (!rules_.is_defined(rule)) fail("the grammar does not define the rule '{:.60}'", rule_name);
        }
        return {root};
    }

private:
    [[noreturn]] void refuse(std::string_view what) const {
        fail("the grammar is wrong in line {}: {}", 1 + std::count(text_.begin(), text_.begin() + at_, '\n'), what);
    }

    char peek() const { return at_ < text_.size() ? text_[at_] : '\0'; }
    static bool is_word(char letter) {
        return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '-' || letter == '_';
    }

    bool accept(std::string_view expected) {
        const bool seen = text_.substr(at_).starts_with(expected);
        at_ += seen ? expected.size() : 0;
        return seen;
    }

    void skip_space(bool across_lines) {
        while (accept(" ") || accept("\t") || accept("\r") || (across_lines && accept("\n")) || peek() == '#') {
            if (peek() == '#') at_ = std::min(text_.find('\n', at_), text_.size());
        }
    }

    std::string_view name() {
        const size_t start = at_;
        while (is_word(peek())) ++at_;
        if (at_ == start) refuse("expected a rule's name");
        return text_.substr(start, at_ - start);
    }

    Symbol rule_named(std::string_view rule_name) {
        if (!named_.contains(rule_name)) named_[rule_name] = rules_.declare();
        return named_[rule_name];
    }

    Sequence alternatives(int32_t depth) {
        if (depth > deepest_nesting) refuse("it is nested too deeply");
        std::vector<Sequence> options;
        do {
            skip_space(true);
            Sequence& option = options.emplace_back();
            for (; is_word(peek()) || std::string_view("\"[(.").find(peek()) != std::string::npos;
                 skip_space(depth > 0)) {
                const Sequence part = repeated(element(depth), depth);
                option.insert(option.end(), part.begin(), part.end());
            }
            // A line that starts with a bar continues the rule.
            const size_t end = at_;
            skip_space(true);
            if (peek() != '|') at_ = end;
        } while (accept("|"));
        return rules_.any_of(options);
    }

    Sequence repeated(Sequence item, int32_t depth) {
        for (skip_space(depth > 0); std::string_view("*+?{").find(peek()) != std::string::npos; skip_space(depth > 0)) {
            const char sign = text_[at_++];
            int32_t least = sign == '+' ? 1 : 0;
            int32_t most = sign == '?' ? 1 : unbounded;
            if (sign == '{') {
                least = most = count(0);
                if (accept(",")) most = count(unbounded);
                if (!accept("}")) refuse("expected }");
            }
            item = rules_.repeat(item, least, most);
        }
        return item;
    }

    int32_t count(int32_t fallback) {
        skip_space(false);
        if (peek() == '-') refuse("a count cannot be negative");
        const auto [end, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), fallback);
        if (error == std::errc::result_out_of_range) refuse("a count is too large");
        at_ = end - text_.data();
        skip_space(false);
        return fallback;
    }

    Sequence element(int32_t depth) {
        if (accept(".")) return rules_.characters({}, true);
        if (accept("(")) {
            Sequence inner = alternatives(depth + 1);
            if (!accept(")")) refuse("expected )");
            return inner;
        }
        if (accept("\"")) {
            std::string bytes;
            while (!accept("\"")) utf8::append(bytes, character());
            return Rules::literal(bytes);
        }
        if (!accept("[")) return {rule_named(name())};
        const bool negated = accept("^");
        std::vector<CodeRange> ranges;
        while (!accept("]")) {
            const char32_t first = character();
            ranges.emplace_back(first, !text_.substr(at_).starts_with("-]") && accept("-") ? character() : first);
        }
        return rules_.characters(std::move(ranges), negated);
    }

    char32_t character() {
        const bool escaped = accept("\\");
        if (at_ == text_.size()) refuse("it ends too soon");
        const utf8::Character next = utf8::at(text_, at_);
        at_ += next.size;
        if (!escaped) return next.code;
        if (next.code == 'n' || next.code == 'r' || next.code == 't')
            return next.code == 'n' ? '\n' : next.code == 'r' ? '\r' : '\t';
        if (next.code != 'x' && next.code != 'u' && next.code != 'U') return next.code;
        const std::string_view digits = text_.substr(at_, next.code == 'x' ? 2 : next.code == 'u' ? 4 : 8);
        uint32_t code = 0;
        if (std::from_chars(digits.begin(), digits.end(), code, 16).ptr != digits.end() || code > utf8::last_code_point)
            refuse("a bad escape");
        at_ += digits.size();
        return code;
    }

    Rules& rules_;
    std::string_view text_;
    size_t at_ = 0;
    std::map<std::string_view, Symbol> named_;
};

}  // namespace

Sequence add_gbnf(Rules& rules, std::string_view text) {
    return Parser(rules, text).whole();
}

}  // namespace quern::grammar
