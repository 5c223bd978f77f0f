#pragma once

#include "text/schema/schema.h"

namespace quern::schema {

/// Intersects the keywords of schemas whose combinators are dealt with.
class Schemas::ShapeReader {
public:
    ShapeReader(Schemas& schemas, const Conjunction& parts) : schemas_(schemas), parts_(parts) {}

    Shape read();

private:
    void read_types(const Json& part);
    void read_constants(const Json& part);
    void read_numbers(const Json& part);
    void read_strings(const Json& part);
    void read_syntax(const std::string& lark);
    void read_items();
    void read_properties();
    void read_other_properties();
    void name_what_is_left(const Json& part);
    void narrow(Length& length, const Json& part, const char* least, const char* most);
    void require_pattern(const std::string& pattern, const char* keyword_name);
    /// What `part` asks of a member, which has this name or else is none of the listed and matches these patterns.
    void add_member_schemas(const Json& part, const std::string* name, const std::set<std::string>& matched,
                            AllOf& value);
    void relax(const std::string& keyword_name) { schemas_.unenforced_.insert(keyword_name); }

    Schemas& schemas_;
    const Conjunction& parts_;
    Shape shape_;
};

}  // namespace quern::schema
