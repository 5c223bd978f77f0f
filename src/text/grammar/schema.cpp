// From a JSON schema to rules. Properties come in the schema's order. Keywords that are not named here are not
// enforced.

#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "text/grammar/rules.h"
#include "text/schema_types.h"

namespace quern::grammar {
namespace {

class Converter {
public:
    Converter(Rules& rules, const Json& root)
        : rules_(rules),
          root_(root),
          // Bounded, or a model could go on with white space or digits for ever.
          space_(add_gbnf(rules, R"(root ::= | " " | "\n" [ \t]{0,32})")),
          integer_(add_gbnf(rules, R"(root ::= "-"? ("0" | [1-9] [0-9]{0,17}))")),
          number_(integer_ + add_gbnf(rules, R"(root ::= ("." [0-9]{1,17})? ([eE] [-+]? [0-9]{1,2})?)")),
          character_(add_gbnf(
              rules, R"(root ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" ([0-9a-cA-Ce-fE-F] hex | [dD] [0-7]) hex hex)
                                        hex ::= [0-9a-fA-F])")),
          comma_(text(",") + space_) {}

    /// Schemas wait in a queue, so that a chain of references takes no stack.
    Sequence whole(const Json& schema) {
        Sequence result = value(schema);
        for (; !pending_.empty(); pending_.pop_front()) rules_.add(known_[pending_.front()], define(*pending_.front()));
        return result;
    }

private:
    static const Json& member(const Json& schema, const char* key) {
        static const Json absent;
        return schema.contains(key) ? schema[key] : absent;
    }

    /// A bound too large to spell out is dropped.
    static int32_t bound(const Json& schema, const char* key, int32_t fallback) {
        const Json& given = member(schema, key);
        return given.is_number() && given >= 0 && given <= most_repetitions ? given.get<int32_t>() : fallback;
    }

    Sequence value(const Json& schema) {
        if (!known_.contains(&schema)) {
            known_[&schema] = rules_.declare();
            pending_.push_back(&schema);
        }
        return {known_[&schema]};
    }

    const Json& followed(const Json& schema) const {
        const Json* target = resolve_reference(root_, member(schema, "$ref"));
        return target != nullptr ? *target : schema;
    }

    Sequence define(const Json& schema) {
        if (&followed(schema) != &schema) return value(followed(schema));
        if (schema.contains("const")) return text(schema["const"].dump());
        std::vector<Sequence> choices;
        for (const Json& constant : member(schema, "enum")) choices.push_back(text(constant.dump()));
        if (!choices.empty()) return rules_.any_of(choices);
        if (!schema.contains("properties")) {
            for (const char* key : {"anyOf", "oneOf"}) {
                for (const Json& option : member(schema, key)) choices.push_back(value(option));
            }
            if (!choices.empty()) return rules_.any_of(choices);
        }
        if (member(schema, "allOf").is_array()) return value(merged(schema));
        Json types = member(schema, "type");
        if (types.is_null() && (schema.contains("properties") || schema.contains("items")))
            types = schema.contains("items") ? "array" : "object";
        if (types.empty()) types = {"object", "array", "string", "number", "boolean", "null"};
        for (const Json& type : types) choices.push_back(of_type(type, schema));
        return rules_.any_of(choices);
    }

    const Json& merged(const Json& schema) {
        Json result = schema;
        Json required = Json::array();
        for (const Json& name : member(schema, "required")) required.push_back(name);
        for (const Json& part : schema["allOf"]) {
            if (followed(part).is_object()) result.update(followed(part), true);
            for (const Json& name : member(followed(part), "required")) required.push_back(name);
        }
        result["required"] = required;
        result.erase("allOf");
        return made_.emplace_back(std::move(result));
    }

    Sequence of_type(const Json& type, const Json& schema) {
        if (type == "object") return text("{") + space_ + members(schema) + space_ + text("}");
        if (type == "array") return text("[") + space_ + elements(schema) + space_ + text("]");
        if (type == "integer" || type == "number") return type == "integer" ? integer_ : number_;
        if (type == "boolean") return rules_.any_of({text("true"), text("false")});
        if (type == "null") return text("null");
        return string(bound(schema, "minLength", 0), bound(schema, "maxLength", unbounded));
    }

    Sequence string(int32_t least, int32_t most) {
        return text("\"") + rules_.repeat(character_, least, most) + text("\"");
    }

    Sequence list(const Sequence& item, int32_t least, int32_t most) {
        if (most == 0) return {};
        const Sequence some =
            item + rules_.repeat(comma_ + item, std::max(least - 1, 0), most == unbounded ? most : most - 1);
        return least > 0 ? some : rules_.any_of({{}, some});
    }

    Sequence elements(const Json& schema) {
        const Json& items = member(schema, "items");
        const Json& fixed = items.is_array() ? items : member(schema, "prefixItems");
        if (!fixed.is_array())
            return list(value(items), bound(schema, "minItems", 0), bound(schema, "maxItems", unbounded));
        Sequence result;
        for (const Json& item : fixed)
            result = std::move(result) + (&item == &fixed.front() ? Sequence() : comma_) + value(item);
        return result;
    }

    Sequence members(const Json& schema) {
        const Json& properties = member(schema, "properties");
        const Json& extra = member(schema, "additionalProperties");
        const bool listed = properties.is_object() && !properties.empty();
        // What may follow, when no member has been written yet and when one has.
        Sequence first;
        Sequence later;
        if (extra != false && (!listed || !extra.is_null())) {
            const Sequence other = string(0, unbounded) + text(":") + space_ + value(extra);
            first = list(other, 0, unbounded);
            later = rules_.repeat(comma_ + other, 0, unbounded);
        }
        if (!listed) return first;
        const std::set<Json> required(member(schema, "required").begin(), member(schema, "required").end());
        for (auto property = properties.rbegin(); property != properties.rend(); ++property) {
            const Sequence onwards =
                rules_.any_of({text(Json(property.key()).dump() + ":") + space_ + value(*property) + later});
            const bool needed = required.contains(property.key());
            first = needed ? onwards : rules_.any_of({onwards, first});
            later = needed ? comma_ + onwards : rules_.any_of({comma_ + onwards, later});
        }
        return first;
    }

    Rules& rules_;
    const Json& root_;
    Sequence space_;
    Sequence integer_;
    Sequence number_;
    Sequence character_;
    Sequence comma_;
    std::map<const Json*, Symbol> known_;
    std::deque<const Json*> pending_;
    std::deque<Json> made_;
};

}  // namespace

Sequence add_schema(Rules& rules, const Json& schema, const Json& root) {
    return Converter(rules, root).whole(schema);
}

}  // namespace quern::grammar
