#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/call_format.h"

namespace quern {

struct OutputEvent {
    enum class Kind : uint8_t {
        reasoning,
        content,
        call_start,      ///< `text` is the tool's whole name
        call_arguments,  ///< more of the open call's arguments; joined, they are a JSON object
        call_end,        ///< never sent for a call that was cut off
    };

    Kind kind = Kind::content;
    std::string text;

    bool operator==(const OutputEvent&) const = default;
};

enum class ReasoningStart : uint8_t {
    never,     ///< `<think>` is ordinary content
    optional,  ///< the reply may start with `<think>`
    open,      ///< the prompt opened the reasoning: RenderedPrompt::opens_reasoning
};

/// Splits a reply into reasoning, content and tool calls while it is generated. Joining neighbouring events of one kind
/// gives the same result however the reply is cut. It never fails: what cannot be parsed is content.
class OutputParser {
public:
    /// `tools` is null or an array in OpenAI's shape; its schemas type the arguments. Without tools there are no calls.
    OutputParser(ReasoningStart reasoning, CallFormat format, const Json& tools);
    OutputParser(OutputParser&&) noexcept;
    OutputParser& operator=(OutputParser&&) noexcept;
    ~OutputParser();

    /// Takes any bytes. Every event's text is valid UTF-8.
    std::vector<OutputEvent> push(std::string_view bytes);
    /// Releases what was held back. A call that is still open stays unfinished.
    std::vector<OutputEvent> finish();

private:
    class Machine;
    std::unique_ptr<Machine> machine_;
};

}  // namespace quern
