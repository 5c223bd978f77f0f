#include "text/grammar.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <random>

#include "formats/model_file.h"
#include "support/scratch.h"
#include "text/parsing.h"

namespace quern::test {
namespace {

class Grammar : public testing::Test {
protected:
    /// Also checks that the masks agree with what is accepted.
    bool takes(const ReplyRules& rules, std::string_view text) {
        const auto constraint = compiler.compile(rules);
        std::vector<int32_t> tokens = tokenizer.encode(text);
        tokens.push_back(tokenizer.eos());
        for (const int32_t token : tokens) {
            constraint->fill_mask(mask);
            const bool accepted = constraint->accept(token);
            EXPECT_EQ(accepted, allowed(token));
            if (!accepted) return false;
        }
        return true;
    }

    bool allowed(int32_t token) const { return (mask[token / 32] >> token % 32 & 1U) != 0; }

    Tokenizer tokenizer{ModelFile::open(tiny_model)};
    GrammarCompiler compiler{tokenizer};
    std::vector<uint32_t> mask = std::vector<uint32_t>(128);
};

TEST_F(Grammar, FollowsGbnf) {
    const ReplyRules rules{.gbnf =
                               "\xef\xbb\xbf# sums\r\nroot ::= term (\"+\" term){0,2}\r\nterm ::= [0-9]+\r\n  | \"(\" "
                               "root \")\" | [^\\x00-\\x7f]\r\n"};
    for (const char* text : {"1", "(1+(22))+3", "é+中+😀"}) EXPECT_TRUE(takes(rules, text)) << text;
    for (const char* text : {"", "1+", "1+2+3+4", "(1", "a", "éé"}) EXPECT_FALSE(takes(rules, text)) << text;
}

TEST_F(Grammar, NamesWhatIsWrong) {
    const auto error = [&](const char* text) { return error_of([&] { compiler.compile({.gbnf = text}); }); };
    EXPECT_EQ(error("root ::= a"), "the grammar does not define the rule 'a'");
    EXPECT_EQ(error("\nroot ::= (\"a\""), "the grammar is wrong in line 2: expected )");
    EXPECT_EQ(error("root ::= root \"a\" | \"a\""), "the grammar is left-recursive, or too ambiguous");
}

TEST_F(Grammar, FollowsSchemas) {
    const Json schema = Json::parse(R"({"type": "object", "required": ["b"], "properties": {"a": {"enum": ["x", 1]},
        "b": {"type": "array", "items": {"type": "integer"}, "maxItems": 2}, "c": {"anyOf": [{"$ref": "#"}, {"type": "string", "maxLength": 999999999, "pattern": "(?<=x"}]}}})");
    for (const char* text : {R"({"b":[]})", R"({"a": "x", "b": [1, -2], "c": {"b": [], "c": "\né"}})"})
        EXPECT_TRUE(takes({.schema = &schema}, text)) << text;
    for (const char* text : {"{}", R"({"b":[1,2,3]})", R"({"b":[1.5]})", R"({"a":"y","b":[]})", R"({"b":[],"d":1})"})
        EXPECT_FALSE(takes({.schema = &schema}, text)) << text;
}

TEST_F(Grammar, LeavesTheReasoningFree) {
    const ReplyRules rules{
        .reasoning = ReasoningStart::open, .tools = &edit_tool, .dialect = &dialects::qwen_xml, .call_required = true};
    const std::string call =
        "<tool_call>\n<function=edit>\n<parameter=text>\n<a\n</parameter>\n</function>\n</tool_call>";
    EXPECT_TRUE(takes(rules, "any <<t thing\n</think>\n\n" + call + "\n" + call));
    EXPECT_TRUE(takes(rules, "unclosed " + call));
    EXPECT_FALSE(takes(rules, "</think>\n\nNo."));
}

TEST_F(Grammar, TextAroundCallsNeedsNoMask) {
    const auto constraint =
        compiler.compile({.reasoning = ReasoningStart::open, .tools = &edit_tool, .dialect = &dialects::qwen_xml});
    const auto is_free_throughout = [&](std::string_view text) {
        bool free = true;
        for (const int32_t token : tokenizer.encode(text)) {
            EXPECT_TRUE(constraint->accept(token)) << text;
            constraint->clone()->fill_mask(mask);
            free &= constraint->is_free();
        }
        return free;
    };
    EXPECT_TRUE(is_free_throughout("A <tool_call>\n<function=other>\n</think>\n\nIf a < b:\n<p>é<|vision_start|>"));
    EXPECT_FALSE(is_free_throughout("<tool_call>\n<function=edit>\n<parameter=text>\na"));
    EXPECT_FALSE(constraint->is_complete());
    is_free_throughout("\n</parameter>\n</function>\n</tool_call>");
    EXPECT_TRUE(is_free_throughout("\nDone."));
}

TEST_F(Grammar, OnlyFillMaskComputesAMask) {
    const ReplyRules rules{.tools = &edit_tool, .dialect = &dialects::qwen_xml};
    const auto first = compiler.compile(rules);
    ASSERT_TRUE(first->accept(tokenizer.find("a")));
    EXPECT_FALSE(first->is_free());
    first->fill_mask(mask);
    EXPECT_EQ(std::ranges::count(mask, ~0U), std::ssize(mask));
    const auto second = compiler.compile(rules);
    ASSERT_TRUE(second->accept(tokenizer.find("a")));
    EXPECT_TRUE(second->is_free());
}

TEST_F(Grammar, ThreadsThatShareAGrammarGetTheMasksOfOneAlone) {
    const ReplyRules rules{.gbnf = R"(root ::= ([^\n]{1,12} "\n"?){1,8})"};
    const auto masks_along = [&](const GrammarCompiler& used, char letter) {
        const auto constraint = used.compile(rules);
        std::vector<std::vector<uint32_t>> masks(20, mask);
        for (size_t i = 0; i < masks.size(); ++i) {
            constraint->fill_mask(masks[i]);
            EXPECT_TRUE(constraint->accept(tokenizer.encode(std::string(1, i % 4 == 3 ? letter : 'a')).front()));
        }
        return masks;
    };
    compiler.compile(rules);
    auto other = std::async(std::launch::async, [&] { return masks_along(compiler, '\n'); });
    EXPECT_EQ(masks_along(compiler, 'b'), masks_along(GrammarCompiler(tokenizer), 'b'));
    EXPECT_EQ(other.get(), masks_along(GrammarCompiler(tokenizer), '\n'));
}

TEST_F(Grammar, AClosedValueMustGoOnValidly) {
    const ReplyRules rules{.tools = &edit_tool, .dialect = &dialects::qwen_xml};
    const auto constraint = compiler.compile(rules);
    for (const int32_t token : tokenizer.encode("<tool_call>\n<function=edit>\n<parameter=either>\na\n</parameter>\n<"))
        ASSERT_TRUE(constraint->accept(token));
    // `text` is still due, so neither the call's end nor more of the value may come.
    EXPECT_FALSE(constraint->accept(tokenizer.find("/")));
    EXPECT_FALSE(constraint->accept(tokenizer.find("x")));
    EXPECT_TRUE(constraint->accept(tokenizer.find("p")));
}

TEST_F(Grammar, MasksHaveAWorkLimit) {
    const ReplyRules rules{.gbnf = R"(root ::= ([^\n]{1,200} "\n"?){1,40})"};
    EXPECT_EQ(error_of([&] { takes(rules, std::string(400, 'a')); }),
              "the grammar is too ambiguous: its masks take too long to compute");
}

TEST_F(Grammar, RandomWalksGiveValidJson) {
    const Json schema = Json::parse(
        R"({"type": "array", "maxItems": 3, "items": {"type": ["number", "string", "boolean"], "maxLength": 9}})");
    std::mt19937 generator(1);
    for (int walk = 0; walk < 100; ++walk) {
        const auto constraint = compiler.compile({.schema = &schema});
        std::string text;
        for (int32_t token = -1; token < 0 || !tokenizer.is_end(token); text += tokenizer.visible_piece(token)) {
            constraint->fill_mask(mask);
            for (token = -1; token < 0 || !allowed(token);)
                token = static_cast<int32_t>(generator() % tokenizer.size());
            ASSERT_TRUE(constraint->accept(token));
        }
        EXPECT_TRUE(Json::accept(text)) << text;
    }
}

}  // namespace
}  // namespace quern::test
