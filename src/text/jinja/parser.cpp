#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace quern::jinja {
namespace {

constexpr size_t largest_source = size_t{1} << 20;
constexpr int32_t deepest_nesting = 64;
/// A chain of operators is a level for each.
constexpr int32_t tallest_tree = 256;

using enum Node::Kind;
using Words = std::initializer_list<std::string_view>;

class Parser {
public:
    explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

    Node whole() {
        Node root = body({});
        if (next().kind != Token::Kind::end) refuse("the end");
        return root;
    }

private:
    class Nesting {
    public:
        explicit Nesting(Parser& parser) : depth_(parser.depth_) {
            if (++depth_ > deepest_nesting)
                fail("line {}: nested more than {} levels deep", parser.next().line, deepest_nesting);
        }
        Nesting(const Nesting&) = delete;
        Nesting& operator=(const Nesting&) = delete;
        ~Nesting() { --depth_; }

    private:
        int32_t& depth_;
    };

    const Token& next(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
    [[noreturn]] void refuse(std::string_view expected) const {
        fail("line {}: expected {}, not '{:.40}'", next().line, expected, next().text);
    }

    bool sees(Words words, size_t ahead = 0) const {
        const Token& token = next(ahead);
        return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
               std::find(words.begin(), words.end(), token.text) != words.end();
    }

    bool accept(std::string_view word) {
        const bool seen = sees({word});
        at_ += seen ? 1 : 0;
        return seen;
    }

    void expect(std::string_view word) {
        if (!accept(word)) refuse(fmt::format("'{}'", word));
    }

    std::string take(Token::Kind kind, std::string_view description) {
        if (next().kind != kind) refuse(description);
        return tokens_[at_++].text;
    }

    std::string name() { return take(Token::Kind::name, "a name"); }
    void close() { take(Token::Kind::close, "the end of the tag"); }

    void adopt(Node& parent, Node child) const {
        parent.height = std::max(parent.height, child.height + 1);
        if (parent.height > tallest_tree)
            fail("line {}: an expression has more than {} levels", next().line, tallest_tree);
        parent.children.push_back(std::move(child));
    }

    template <class... Children>
    Node make(Node::Kind kind, std::string node_name, Children... children) const {
        Node node{kind, next().line, std::move(node_name)};
        (adopt(node, std::move(children)), ...);
        return node;
    }

    Node constant(Value value) const { return {literal, next().line, {}, {}, std::move(value)}; }

    /// Stops inside the tag that starts with one of `endings`.
    Node body(Words endings) {
        const Nesting nesting(*this);
        Node result = make(sequence, "");
        while (next().kind != Token::Kind::end) {
            const Token& token = tokens_[at_++];
            if (token.kind == Token::Kind::text) {
                adopt(result, make(output, "", constant(Value::of_text(token.text))));
            } else if (token.kind == Token::Kind::open_output) {
                adopt(result, make(output, "", bare_tuple(&Parser::expression)));
                close();
            } else if (sees(endings)) {
                return result;
            } else {
                adopt(result, statement());
                close();
            }
        }
        if (endings.size() > 0) refuse(*std::prev(endings.end()));
        return result;
    }

    Node closed_body(std::string_view ending) {
        close();
        Node result = body({ending});
        expect(ending);
        return result;
    }

    Node statement() {
        if (accept("if")) return if_statement();
        if (accept("for")) return for_statement();
        if (accept("generation")) return closed_body("endgeneration");
        if (sees({"break", "continue"})) return make(loop_exit, name());
        if (accept("set")) {
            Node target = bare_tuple(&Parser::assignment_target);
            return make(assign, "", std::move(target),
                        accept("=") ? bare_tuple(&Parser::expression) : make(capture, "", closed_body("endset")));
        }
        if (!accept("macro")) refuse("if, for, set or macro");
        Node result = make(macro, name(), Node{});
        expect("(");
        delimited(")", [&] {
            Node parameter = make(keyword, name());
            adopt(parameter, accept("=") ? expression() : constant({}));
            adopt(result, std::move(parameter));
        });
        result.children.front() = closed_body("endmacro");
        return result;
    }

    Node if_statement() {
        Node result = make(branch, "");
        do {
            adopt(result, expression());
            close();
            adopt(result, body({"elif", "else", "endif"}));
        } while (accept("elif"));
        if (accept("endif")) return result;
        expect("else");
        adopt(result, constant(true));
        adopt(result, closed_body("endif"));
        return result;
    }

    Node for_statement() {
        Node result = make(loop, "", bare_tuple(&Parser::assignment_target));
        expect("in");
        adopt(result, bare_tuple(&Parser::disjunction));
        adopt(result, accept("if") ? expression() : constant(true));
        close();
        adopt(result, body({"else", "endfor"}));
        adopt(result, name() == "else" ? closed_body("endfor") : make(sequence, ""));
        return result;
    }

    Node assignment_target() {
        const Nesting nesting(*this);
        if (accept("(")) {
            Node inner = bare_tuple(&Parser::assignment_target);
            expect(")");
            return inner;
        }
        Node target = make(variable, name());
        return accept(".") ? make(attribute, name(), std::move(target)) : target;
    }

    Node bare_tuple(Node (Parser::*element)()) {
        Node first = (this->*element)();
        if (!sees({","})) return first;
        Node result = make(tuple, "", std::move(first));
        while (accept(",") && !sees({")"})) adopt(result, (this->*element)());
        return result;
    }

    void delimited(std::string_view closing, const auto& element) {
        while (!accept(closing)) {
            element();
            if (!sees({closing})) expect(",");
        }
    }

    Node expression() {
        const Nesting nesting(*this);
        Node value = disjunction();
        while (accept("if")) {
            Node condition = disjunction();
            value = make(conditional, "", std::move(condition), std::move(value),
                         accept("else") ? expression() : constant({}));
        }
        return value;
    }

    Node chain(Words operators, Node (Parser::*operand)()) {
        Node left = (this->*operand)();
        while (sees(operators)) {
            std::string symbol = tokens_[at_++].text;
            left = make(binary, std::move(symbol), std::move(left), (this->*operand)());
        }
        return left;
    }

    Node disjunction() { return chain({"or"}, &Parser::conjunction); }
    Node conjunction() { return chain({"and"}, &Parser::negation); }
    Node sum() { return chain({"+", "-"}, &Parser::concatenation); }
    Node concatenation() { return chain({"~"}, &Parser::product); }
    Node product() { return chain({"*", "/", "//", "%"}, &Parser::power); }
    Node power() { return chain({"**"}, &Parser::filtered); }

    Node negation() {
        if (!accept("not")) return comparison();
        const Nesting nesting(*this);
        return make(unary, "not", negation());
    }

    Node comparison() {
        Node result = sum();
        for (bool first = true; sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
             first = false) {
            std::string symbol = accept("not") ? "not " : "";
            symbol += tokens_[at_++].text;
            if (first) {
                result = make(binary, std::move(symbol), std::move(result), sum());
                continue;
            }
            // a < b < c is a < b and b < c.
            Node middle = (result.name == "and" ? result.children[1] : result).children[1];
            if (middle.height > 4) refuse("a simpler chain of comparisons");
            result = make(binary, "and", std::move(result), make(binary, std::move(symbol), std::move(middle), sum()));
        }
        return result;
    }

    Node filtered() {
        Node subject = signed_operand();
        for (;;) {
            if (accept("|")) {
                subject = make(filter, name(), std::move(subject));
                if (accept("(")) arguments(subject);
            } else if (accept("is")) {
                const bool negated = accept("not");
                subject = make(test, name(), std::move(subject));
                const bool operand = next().kind == Token::Kind::name || next().kind == Token::Kind::string ||
                                     next().kind == Token::Kind::number || sees({"[", "{"});
                if (accept("(")) {
                    arguments(subject);
                } else if (operand && !sees({"else", "or", "and", "if", "is"})) {
                    adopt(subject, postfix());
                }
                if (negated) subject = make(unary, "not", std::move(subject));
            } else {
                return subject;
            }
        }
    }

    Node signed_operand() {
        if (!sees({"-", "+"})) return postfix();
        const Nesting nesting(*this);
        std::string sign = tokens_[at_++].text;
        return make(unary, std::move(sign), signed_operand());
    }

    void arguments(Node& callee) {
        delimited(")", [&] {
            if (!sees({"="}, 1) || next().kind != Token::Kind::name) return adopt(callee, expression());
            std::string key = name();
            expect("=");
            adopt(callee, make(keyword, std::move(key), expression()));
        });
    }

    Node postfix() {
        Node subject = primary();
        for (;;) {
            if (accept(".")) {
                subject = next().kind == Token::Kind::number ? make(item, "", std::move(subject), primary())
                                                             : make(attribute, name(), std::move(subject));
            } else if (accept("(")) {
                subject = make(call, "", std::move(subject));
                arguments(subject);
            } else if (accept("[")) {
                const auto bound = [&] { return sees({":", "]"}) ? constant(Value::None{}) : expression(); };
                subject = make(item, "", std::move(subject), bound());
                if (accept(":")) {
                    subject.kind = slice;
                    adopt(subject, bound());
                    adopt(subject, accept(":") ? bound() : constant(Value::None{}));
                }
                expect("]");
            } else {
                return subject;
            }
        }
    }

    Node number() {
        const std::string digits = tokens_[at_++].text;
        const char* end = digits.data() + digits.size();
        int64_t whole = 0;
        if (const auto result = std::from_chars(digits.data(), end, whole);
            result.ec == std::errc() && result.ptr == end)
            return constant(whole);
        double real = 0;
        std::from_chars(digits.data(), end, real);
        return constant(real);
    }

    Node primary() {
        if (next().kind == Token::Kind::number) return number();
        if (next().kind == Token::Kind::string) {
            std::string joined;
            while (next().kind == Token::Kind::string) joined += tokens_[at_++].text;
            return constant(Value::of_text(std::move(joined)));
        }
        if (accept("true") || accept("True")) return constant(true);
        if (accept("false") || accept("False")) return constant(false);
        if (accept("none") || accept("None")) return constant(Value::None{});
        if (accept("(")) {
            Node inner = sees({")"}) ? make(tuple, "") : bare_tuple(&Parser::expression);
            expect(")");
            return inner;
        }
        if (!sees({"[", "{"})) return make(variable, take(Token::Kind::name, "a value"));
        Node result = make(tokens_[at_++].text == "[" ? list : mapping, "");
        delimited(result.kind == list ? "]" : "}", [&] {
            adopt(result, expression());
            if (result.kind == list) return;
            expect(":");
            adopt(result, expression());
        });
        return result;
    }

    std::vector<Token> tokens_;
    size_t at_ = 0;
    int32_t depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) {
    if (source.size() > largest_source) fail("it is longer than {} bytes", largest_source);
    return Parser(lex(source)).whole();
}

}  // namespace quern::jinja
