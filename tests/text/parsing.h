#pragma once

#include <nlohmann/json.hpp>

#include "text/output_parser.h"

namespace quern::test {

inline const Json edit_tool = Json::parse(R"([{"type": "function", "function": {"name": "edit", "parameters": {
    "type": "object", "required": ["text"], "$defs": {"flag": {"type": "boolean"}}, "properties": {
    "text": {"type": "string"}, "line": {"type": ["integer", "null"]}, "force": {"$ref": "#/$defs/flag"},
    "either": {"anyOf": [{"type": "string"}, {"type": "array"}]}}}}}])");

/// Feeds the text in parts of `step` bytes, and writes the events as "<kind letter>:<text>|".
inline std::string parse(std::string_view text, size_t step, const Dialect& dialect,
                         ReasoningStart start = ReasoningStart::optional, bool extracts_reasoning = true) {
    OutputParser parser(start, dialect, edit_tool, extracts_reasoning);
    std::string written;
    char last = 0;
    const auto add = [&](const std::vector<OutputEvent>& events) {
        for (const OutputEvent& event : events) {
            const char kind = std::string_view("RCSAE")[static_cast<size_t>(event.kind)];
            if (kind != last || kind == 'S') written += {'|', kind, ':'};
            written += event.text;
            last = kind;
        }
    };
    for (size_t at = 0; at < text.size(); at += step) add(parser.push(text.substr(at, step)));
    add(parser.finish());
    return written;
}

}  // namespace quern::test
