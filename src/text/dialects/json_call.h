#pragma once

#include <string>

#include "text/dialects/calls.h"

/// What the dialects share that write a call as one JSON object, with its name and its arguments.
namespace quern::dialects {

/// Follows a JSON object, without checking it, to find its end.
class ObjectEnd {
public:
    /// How many of these bytes belong to the object.
    size_t advance(std::string_view bytes);
    bool is_reached() const { return depth_ == 0; }
    /// Whether a '<' has come outside strings, as it cannot in JSON.
    bool has_met_tag() const { return met_tag_; }

private:
    int32_t depth_ = 0;
    bool in_string_ = false;
    bool escaped_ = false;
    bool met_tag_ = false;
};

class JsonCallReader : public CallReader {
public:
    Progress read(Scanner& scanner) override;

protected:
    /// `closing` is a pattern for what follows the object.
    explicit JsonCallReader(std::string closing) : closing_(std::move(closing)) {}

    /// Matches `opening` and then a call up to the brace of its arguments, under either of their usual keys.
    static Match sees_head(const Scanner& scanner, const std::string& opening);
    void start(Scanner& scanner, const Match& head);
    /// For a call whose object has been taken whole.
    void expect_closing() { phase_ = Phase::closing; }

private:
    enum class Phase : uint8_t { arguments, last_brace, closing };

    std::string closing_;
    Phase phase_ = Phase::arguments;
    ObjectEnd arguments_end_;
};

/// The patterns of the heads that `sees_head` matches for this name, which is quoted.
std::vector<std::string> json_call_heads(const std::string& quoted_name);

/// The object of a call of any of the tools.
grammar::Sequence json_calls(grammar::SchemaGrammar& values, Toolbox& tools);

}  // namespace quern::dialects
