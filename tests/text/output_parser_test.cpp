#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "text/parsing.h"
#include "text/stop_strings.h"

namespace quern::test {
namespace {

using namespace dialects;

std::string xml_call(const std::string& key, const std::string& value) {
    return "<tool_call>\n<function=edit>\n<parameter=" + key + ">\n" + value +
           "\n</parameter>\n</function>\n</tool_call>";
}

std::string arguments_of(const std::string& key, const std::string& value) {
    const std::string events = parse(xml_call(key, value), 3, qwen_xml);
    return events.substr(10, events.size() - 13);
}

TEST(OutputParser, SplitsReasoningContentAndCalls) {
    EXPECT_EQ(parse("Hm.\n</think>\n\nOn it.\n\n" + xml_call("text", "a") + "\n" + xml_call("line", "2"), 1, qwen_xml,
                    ReasoningStart::open),
              R"(|R:Hm.|C:On it.|S:edit|A:{"text":"a"}|E:|S:edit|A:{"line":2}|E:)");
}

TEST(OutputParser, TypesArgumentsByTheirSchema) {
    EXPECT_EQ(arguments_of("text", "12"), R"({"text":"12"})");
    EXPECT_EQ(arguments_of("text", "\n  a\n"), R"({"text":"\n  a\n"})");
    EXPECT_EQ(arguments_of("text", ""), R"({"text":""})");
    EXPECT_EQ(arguments_of("text", "x</parameter>y"), R"({"text":"x</parameter>y"})");
    EXPECT_EQ(arguments_of("line", "None"), R"({"line":null})");
    EXPECT_EQ(arguments_of("line", "two"), R"({"line":"two"})");
    EXPECT_EQ(arguments_of("force", "True"), R"({"force":true})");
    EXPECT_EQ(arguments_of("either", "[1]"), R"({"either":[1]})");
    EXPECT_EQ(arguments_of("either", "1"), R"({"either":"1"})");
}

TEST(OutputParser, ACallInTheReasoningCountsIfItFitsAndEndsTheReply) {
    const std::string call = xml_call("text", "a");
    const std::string made = R"(|S:edit|A:{"text":"a"}|E:)";
    const auto thought = [](const std::string& text) { return parse(text, 2, qwen_xml, ReasoningStart::open); };
    EXPECT_EQ(thought("Hm. " + call), "|R:Hm." + made);
    EXPECT_EQ(thought("Hm. " + call + "\n" + call + "\n</think>\n\n"), "|R:Hm." + made + made);
    EXPECT_EQ(thought("I use <tool_call> tags.\n</think>\n\nHi"), "|R:I use <tool_call> tags.|C:Hi");
    EXPECT_EQ(thought("Use <tool_call>: " + call), "|R:Use <tool_call>:" + made);
    EXPECT_EQ(thought(call + "\n</think>\n\n" + call), "|R:" + call + made);
    EXPECT_EQ(thought(call + " Yes. " + call), "|R:" + call + " Yes." + made);
    EXPECT_EQ(thought(call + " Or not.</think>"), "|R:" + call + " Or not.");
    EXPECT_EQ(thought(xml_call("line", "1")), "|R:" + xml_call("line", "1"));
    const std::string fragment = "<tool_call>\n<function=edit>\n<parameter=text>\n...";
    EXPECT_EQ(thought(fragment + "</think>" + call), "|R:" + fragment + made);
    EXPECT_EQ(parse("<think>" + call + "</think>" + call, 2, qwen_xml, ReasoningStart::optional, false),
              "|C:<think>" + call + "</think>" + made);

    OutputParser cut_off(ReasoningStart::open, qwen_xml, edit_tool);
    EXPECT_TRUE(cut_off.push(call).empty());
    EXPECT_EQ(cut_off.finish(true).back().kind, OutputEvent::Kind::reasoning);
}

TEST(OutputParser, RecoversQwensSlips) {
    const std::string end = "\n</function>\n</tool_call>";
    EXPECT_EQ(parse("Ok.\n<function=edit>\n<parameter=text>\na\n</parameter>" + end, 1, qwen_xml),
              R"(|C:Ok.|S:edit|A:{"text":"a"}|E:)");
    EXPECT_EQ(parse("<tool_call>\n<function=edit>\n<parameter=text>\na\n<parameter=line>\n1" + end, 1, qwen_xml),
              R"(|S:edit|A:{"text":"a","line":1}|E:)");
    for (const std::string text : {"Use <function=edit>\n.", "<function=other>\n."})
        EXPECT_EQ(parse(text, 1, qwen_xml), "|C:" + text);
    for (const std::string value :
         {"a\n<parameter=other>\nb", "a\n<parameter=text>\nb", "a\n</function>\nb", "</tool_call>"})
        EXPECT_EQ(arguments_of("text", value), Json({{"text", value}}).dump());
}

TEST(OutputParser, ReadsTheJsonForms) {
    EXPECT_EQ(
        parse("<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"text\": \"}\\\"\"}}\n</tool_call>", 1, hermes_json),
        R"(|S:edit|A:{"text": "}\""}|E:)");
    EXPECT_EQ(parse(R"(<tool_call>{"arguments": {"line": 1}, "name": "edit"}</tool_call>)", 4, hermes_json),
              R"(|S:edit|A:{"line":1}|E:)");
    EXPECT_EQ(parse(R"({"name": "edit", "parameters": {}})", 1, llama_json), "|S:edit|A:{}|E:");
    EXPECT_EQ(parse(R"({"name": "Ada", "parameters": {}})", 1, llama_json), R"(|C:{"name": "Ada", "parameters": {}})");
}

TEST(OutputParser, WhatIsNoCallIsTextAndACutCallStaysUnfinished) {
    EXPECT_EQ(parse("a <tool_call> b", 1, qwen_xml), "|C:a <tool_call> b");
    EXPECT_EQ(parse("<tool_call>{1}", 1, hermes_json), "|C:<tool_call>{1}");
    EXPECT_EQ(parse("<tool_call>\n<function=edit>\n<parameter=text>\nab", 1, qwen_xml), R"(|S:edit|A:{"text":"ab)");
    EXPECT_EQ(parse("\xc3\xa9\xff\xe2\x82", 1, plain), "|C:\xc3\xa9\xef\xbf\xbd\xef\xbf\xbd");
}

TEST(OutputParser, TheCutsDoNotMatter) {
    const std::vector<std::string> pieces{"<think>",
                                          "</think>",
                                          "<tool_call>",
                                          "</tool_call>",
                                          "<function=edit>",
                                          "</function>",
                                          "<parameter=text>",
                                          "<parameter=line>",
                                          "</parameter>",
                                          "\n",
                                          " ",
                                          "<",
                                          "é",
                                          "\xe2",
                                          "1",
                                          "{",
                                          "}",
                                          "\"",
                                          "\\",
                                          R"({"name": "edit", "arguments": {)",
                                          xml_call("text", "b")};
    EXPECT_TRUE(rc::check([&] {
        std::string text;
        for (const std::string& piece : *rc::gen::container<std::vector<std::string>>(rc::gen::elementOf(pieces)))
            text += piece;
        for (const Dialect* dialect : {&qwen_xml, &hermes_json, &llama_json}) {
            for (const size_t step : {1, 2, 7})
                RC_ASSERT(parse(text, step, *dialect) == parse(text, text.size() + 1, *dialect));
        }
    }));
}

TEST(StopStrings, HoldBackWhatMayStartOne) {
    StopStrings stops({"aab", "xyz"});
    EXPECT_EQ(stops.push("1aa"), "1");
    EXPECT_EQ(stops.push("a"), "a");
    EXPECT_EQ(stops.push("b2"), "");
    EXPECT_EQ(stops.match(), "aab");
}

}  // namespace
}  // namespace quern::test
