#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/schema/context_free.h"
#include "text/schema/dfa.h"
#include "text/schema/numbers.h"

/// JSON Schema, with its references and combinators multiplied out. The grammar and the parser of calls both read it.
namespace quern::schema {

/// Schemas that a value must all fit. Empty admits anything.
using AllOf = std::vector<const Json*>;

enum Type : uint8_t { null = 1, boolean = 2, number = 4, string = 8, array = 16, object = 32, any_type = 63 };

inline constexpr int32_t any_length = -1;

struct Length {
    int32_t least = 0;
    int32_t most = any_length;

    bool contains(size_t size) const {
        return size >= static_cast<size_t>(least) && (most == any_length || size <= static_cast<size_t>(most));
    }
    auto operator<=>(const Length&) const = default;
};

struct Property {
    std::string name;
    AllOf value;
    bool required = false;
};

/// Members whose names are not listed.
struct OtherProperties {
    std::shared_ptr<const Dfa> names;  ///< null admits all
    AllOf value;
    /// Whether the schema asks for them. Those that it merely does not forbid are not written.
    bool invited = false;
};

/// One way of fitting a schema, with no alternatives left but its types.
struct Shape {
    uint8_t types = any_type;
    /// The values of `enum` and `const`. They must fit the rest too.
    std::optional<std::vector<const Json*>> constants;

    NumberRange numbers;

    std::shared_ptr<const Dfa> pattern;  ///< with the format; null admits all
    Length characters;
    /// The recursive grammar of a custom tool's input. A shape that has one has no pattern or length.
    std::shared_ptr<const ContextFree> syntax;

    std::vector<AllOf> first_items;
    AllOf later_items;
    Length items;

    std::vector<Property> properties;
    std::vector<OtherProperties> other_properties;
    /// Its `properties` is empty and invites no others. People mean any object by that, but a tool without parameters.
    bool lists_no_properties = false;
    bool needs_a_property = false;

    const Property* property(std::string_view name) const;
    /// The schemas of a member with this name; null if there may be none.
    const AllOf* member(const std::string& name) const;
    bool admits_any_string() const {
        return (types & string) != 0 && !constants && !pattern && !syntax && characters == Length{};
    }
};

/// Reads the schemas of one request as they are needed. They must outlive it. Nothing in a schema is an error: what
/// cannot be enforced is left out, and named in `unenforced`.
class Schemas {
public:
    /// In states of automata, schemas visited and text copied. Past it, what is left is not enforced.
    static constexpr size_t most_work = 1'000'000;
    static constexpr size_t copied_bytes_in_a_step = 4;

    /// Makes a document known, so that its references can be followed. Returns it as a schema.
    AllOf add(const Json& document);

    /// A value fits the schema if it fits one of these.
    const std::vector<Shape>& shapes(const AllOf& schema);
    bool fits(const Json& value, const AllOf& schema);
    bool fits(const Json& value, const Shape& shape);
    bool fits_all_but_constants(const Json& value, const Shape& shape);

    /// Counts this work, and says whether the limit still holds.
    bool can_afford(size_t work) { return (work_ += work) <= most_work; }
    /// The keywords that have been left out so far.
    std::set<std::string>& unenforced() { return unenforced_; }

private:
    class ShapeReader;

    /// Schemas without their combinators, that a value must all fit.
    using Conjunction = std::vector<const Json*>;

    void index(const Json& node, const Json& resource);
    const Json* referred_by(const Json& schema);
    std::vector<Conjunction> multiplied_out(const AllOf& schema);
    std::vector<Conjunction> alternatives_of(const Json& schema, std::vector<const Json*>& path);
    /// Whether no value is in two options of this schema's `oneOf`, as far as their types and constants tell.
    bool are_exclusive(const Json& schema);
    bool are_disjoint(const Shape& a, const Shape& b, bool looks_at_members);
    /// The work of copying a value into a grammar.
    size_t weight_of(const Json& value);
    /// Null if it cannot be enforced.
    std::shared_ptr<const Dfa> compiled(const std::string& pattern);

    /// For each schema with a `$ref`, the schema in which its pointer starts.
    std::map<const Json*, const Json*> resources_;
    std::map<std::pair<const Json*, std::string>, const Json*> anchors_;
    std::map<std::string, const Json*> identified_;
    std::map<AllOf, std::vector<Shape>> shapes_;
    std::map<std::string, std::shared_ptr<const Dfa>> patterns_;
    std::map<const Json*, size_t> weights_;
    std::set<const Json*> checked_options_;
    std::set<std::string> unenforced_;
    size_t work_ = 0;
    std::map<std::pair<const Json*, AllOf>, bool> verdicts_;
    int32_t checks_open_ = 0;
};

Type type_of(const Json& value);
/// Null if absent.
const Json& keyword(const Json& schema, const char* name);

}  // namespace quern::schema
