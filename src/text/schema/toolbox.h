#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/schema/schema.h"

namespace quern {

struct Tool {
    std::string name;
    /// The forms that its arguments may take, each an object. There are several under a top-level `anyOf` or `oneOf`.
    std::vector<schema::Shape> shapes;
    /// The parameters that any of them lists.
    std::set<std::string, std::less<>> parameters;
};

/// The tools of one request. A tool's schema is read when it is first asked for.
class Toolbox {
public:
    /// Null, or an array in OpenAI's shape. Of two tools with one name, the first counts.
    explicit Toolbox(const Json& tools);

    const std::vector<std::string>& names() const { return names_; }
    /// Null if there is none of this name.
    const Tool* find(std::string_view name);
    /// Whether there is such a tool, and this JSON text fits its parameters.
    bool accepts(std::string_view name, std::string_view arguments);
    schema::Schemas& schemas() { return schemas_; }

private:
    struct Entry {
        const Json* parameters;
        std::optional<Tool> tool;
    };

    std::shared_ptr<const Json> tools_;
    std::vector<std::string> names_;
    std::map<std::string, Entry, std::less<>> entries_;
    schema::Schemas schemas_;
};

}  // namespace quern
