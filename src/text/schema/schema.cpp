#include "text/schema/schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/url.h"
#include "text/grammar/strings.h"
#include "text/schema/regex.h"
#include "text/schema/shape_reader.h"
#include "text/utf8.h"

namespace quern::schema {
namespace {

constexpr size_t most_alternatives = 1024;
constexpr size_t longest_chain = 128;

void append_new(AllOf& all, const AllOf& more) {
    for (const Json* schema : more) {
        if (std::find(all.begin(), all.end(), schema) == all.end()) all.push_back(schema);
    }
}

/// Each of `left` joined with each of `right`.
std::vector<AllOf> crossed(const std::vector<AllOf>& left, const std::vector<AllOf>& right) {
    std::vector<AllOf> joined;
    for (const AllOf& a : left) {
        for (const AllOf& b : right) append_new(joined.emplace_back(a), b);
    }
    return joined;
}

}  // namespace

Type type_of(const Json& value) {
    if (value.is_structured()) return value.is_array() ? array : object;
    return value.is_string() ? string : value.is_number() ? number : value.is_boolean() ? boolean : null;
}

const Json& keyword(const Json& schema, const char* name) {
    static const Json absent;
    const auto found = schema.find(name);
    return found != schema.end() ? *found : absent;
}

const Property* Shape::property(std::string_view name) const {
    const auto found = std::find_if(properties.begin(), properties.end(), [&](auto& one) { return one.name == name; });
    return found != properties.end() ? &*found : nullptr;
}

const AllOf* Shape::member(const std::string& name) const {
    if (const Property* listed = property(name)) return &listed->value;
    for (const OtherProperties& other : other_properties) {
        if (!other.names || other.names->matches(name)) return &other.value;
    }
    return nullptr;
}

AllOf Schemas::add(const Json& document) {
    index(document, document);
    return {&document};
}

void Schemas::index(const Json& node, const Json& resource) {
    if (!node.is_structured()) return;
    const Json* scope = &resource;
    for (const char* name : {"$id", "id", "$anchor"}) {
        if (!keyword(node, name).is_string()) continue;
        const std::string id = node[name];
        if (id.starts_with('#') || name == std::string_view("$anchor")) {
            anchors_.emplace(std::pair(scope, id.substr(id.starts_with('#') ? 1 : 0)), &node);
            continue;
        }
        identified_.emplace(id.substr(0, id.find('#')), &node);
        // People give ids to parts, and still mean the document's definitions.
        if (node.contains("$defs") || node.contains("definitions")) scope = &node;
    }
    if (node.contains("$ref")) resources_[&node] = scope;
    for (const Json& child : node) index(child, *scope);
}

const Json* Schemas::referred_by(const Json& schema) {
    const std::string reference = schema["$ref"];
    const size_t hash = std::min(reference.find('#'), reference.size());
    const Json* resource = resources_.at(&schema);
    if (hash > 0) {
        const auto found = identified_.find(reference.substr(0, hash));
        if (found == identified_.end()) return nullptr;
        resource = found->second;
    }
    const std::string fragment =
        percent_decoded(std::string_view(reference).substr(std::min(hash + 1, reference.size())));
    if (const auto found = anchors_.find({resource, fragment}); found != anchors_.end()) return found->second;
    try {
        return &resource->at(Json::json_pointer(fragment));
    } catch (const Json::exception&) {
        return nullptr;
    }
}

std::vector<Schemas::Conjunction> Schemas::alternatives_of(const Json& schema, std::vector<const Json*>& path) {
    if (schema == false) return {};
    std::vector<Conjunction> alternatives(1);
    if (!schema.is_object()) return alternatives;
    // A schema that includes itself, with no member or item in between, says nothing new the second time.
    if (std::find(path.begin(), path.end(), &schema) != path.end() || path.size() == longest_chain) {
        unenforced_.insert("$ref");
        return alternatives;
    }
    alternatives.front().push_back(&schema);
    path.push_back(&schema);
    const auto affords = [&](const char* name) {
        if (!can_afford(alternatives.size())) unenforced_.insert(name);
        return work_ <= most_work;
    };
    const auto require = [&](const std::vector<Conjunction>& options, const char* name) {
        if (alternatives.size() * options.size() <= most_alternatives)
            alternatives = crossed(alternatives, options);
        else
            unenforced_.insert(name);
    };
    if (keyword(schema, "$ref").is_string() && affords("$ref")) {
        if (const Json* target = referred_by(schema))
            require(alternatives_of(*target, path), "$ref");
        else
            unenforced_.insert("$ref");
    }
    if (keyword(schema, "allOf").is_array()) {
        for (const Json& part : schema["allOf"]) {
            if (affords("allOf")) require(alternatives_of(part, path), "allOf");
        }
    }
    for (const char* name : {"anyOf", "oneOf"}) {
        if (!keyword(schema, name).is_array() || schema[name].empty() || !affords(name)) continue;
        std::vector<Conjunction> options;
        for (const Json& option : schema[name]) {
            for (Conjunction& conjunction : alternatives_of(option, path)) options.push_back(std::move(conjunction));
        }
        can_afford(options.size());
        require(options, name);
    }
    // OpenAPI's `nullable`, beside a reference or combinator. Beside a type, it is read with that.
    static const Json only_null{{"type", "null"}};
    if (keyword(schema, "nullable") == true && (alternatives.size() != 1 || alternatives.front().size() > 1))
        alternatives.push_back({&only_null});
    path.pop_back();
    return alternatives;
}

std::vector<Schemas::Conjunction> Schemas::multiplied_out(const AllOf& schema) {
    std::vector<Conjunction> alternatives(1);
    for (const Json* part : schema) {
        std::vector<const Json*> path;
        const std::vector<Conjunction> options = alternatives_of(*part, path);
        if (alternatives.size() * options.size() <= most_alternatives)
            alternatives = crossed(alternatives, options);
        else
            unenforced_.insert("allOf");
    }
    return alternatives;
}

const std::vector<Shape>& Schemas::shapes(const AllOf& schema) {
    AllOf distinct;
    append_new(distinct, schema);
    const auto [entry, added] = shapes_.try_emplace(std::move(distinct));
    if (!added) return entry->second;
    const std::vector<Conjunction> alternatives = multiplied_out(entry->first);
    for (const Conjunction& conjunction : alternatives) {
        if (Shape shape = ShapeReader(*this, conjunction).read(); shape.types != 0)
            entry->second.push_back(std::move(shape));
    }
    for (const Conjunction& conjunction : alternatives) {
        for (const Json* part : conjunction) {
            if (!keyword(*part, "oneOf").is_array() || !checked_options_.insert(part).second) continue;
            if (!are_exclusive(*part)) unenforced_.insert("oneOf");
        }
    }
    return entry->second;
}

bool Schemas::are_exclusive(const Json& schema) {
    std::vector<std::vector<Shape>> options;
    for (const Json& option : schema["oneOf"]) {
        std::vector<Shape>& of_option = options.emplace_back();
        for (const Conjunction& conjunction : crossed({{&schema}}, multiplied_out({&option})))
            of_option.push_back(ShapeReader(*this, conjunction).read());
        for (size_t earlier = 0; earlier + 1 < options.size(); ++earlier) {
            for (const Shape& a : options[earlier]) {
                for (const Shape& b : of_option) {
                    if (!can_afford(1) || !are_disjoint(a, b, true)) return false;
                }
            }
        }
    }
    return true;
}

bool Schemas::are_disjoint(const Shape& a, const Shape& b, bool looks_at_members) {
    const uint8_t shared = a.types & b.types;
    if (shared == 0) return true;
    if (a.constants && b.constants) {
        const auto in_b = [&](const Json* value) {
            return std::any_of(b.constants->begin(), b.constants->end(), [&](auto other) { return *other == *value; });
        };
        return can_afford(a.constants->size() * b.constants->size() / 16) &&
               std::none_of(a.constants->begin(), a.constants->end(), in_b);
    }
    if (shared != object || !looks_at_members) return false;
    const auto tells_apart = [&](const Property& property, const Shape& other) {
        if (!property.required) return false;
        const AllOf* theirs = other.member(property.name);
        if (theirs == nullptr) return true;
        const std::vector<Conjunction> ours = multiplied_out(property.value);
        const std::vector<Conjunction> others = multiplied_out(*theirs);
        return ours.size() == 1 && others.size() == 1 &&
               are_disjoint(ShapeReader(*this, ours[0]).read(), ShapeReader(*this, others[0]).read(), false);
    };
    return std::any_of(a.properties.begin(), a.properties.end(), [&](auto& one) { return tells_apart(one, b); }) ||
           std::any_of(b.properties.begin(), b.properties.end(), [&](auto& one) { return tells_apart(one, a); });
}

size_t Schemas::weight_of(const Json& value) {
    const auto [entry, added] = weights_.try_emplace(&value);
    if (added) entry->second = dump(value).size() / copied_bytes_in_a_step;
    return entry->second;
}

std::shared_ptr<const Dfa> Schemas::compiled(const std::string& pattern) {
    const auto [entry, added] = patterns_.try_emplace(pattern);
    if (!added || !can_afford(1)) return entry->second;
    try {
        entry->second = std::make_shared<Dfa>(search_regex(pattern));
        can_afford(entry->second->states.size());
    } catch (const Unenforceable&) {
        can_afford(Dfa::most_states / 4);
    }
    return entry->second;
}

bool Schemas::fits(const Json& value, const AllOf& schema) {
    if (schema.empty()) return true;
    // Remembering the verdicts keeps nested unions from taking exponential time.
    ++checks_open_;
    const auto [entry, added] = verdicts_.try_emplace({&value, schema});
    if (added) {
        const std::vector<Shape>& options = shapes(schema);
        entry->second = std::any_of(options.begin(), options.end(), [&](auto& shape) { return fits(value, shape); });
    }
    const bool verdict = entry->second;
    if (--checks_open_ == 0) verdicts_.clear();
    return verdict;
}

bool Schemas::fits(const Json& value, const Shape& shape) {
    const auto is_value = [&](const Json* constant) { return *constant == value; };
    return (!shape.constants || std::any_of(shape.constants->begin(), shape.constants->end(), is_value)) &&
           fits_all_but_constants(value, shape);
}

bool Schemas::fits_all_but_constants(const Json& value, const Shape& shape) {
    if ((shape.types & type_of(value)) == 0) return false;
    if (value.is_number()) return shape.numbers.contains(value);
    if (value.is_string()) {
        const auto& text = value.get_ref<const std::string&>();
        return shape.characters.contains(text.size() -
                                         std::count_if(text.begin(), text.end(), utf8::is_continuation)) &&
               (!shape.pattern || shape.pattern->matches(text)) &&
               (!shape.syntax || grammar::derives(*shape.syntax, text));
    }
    if (value.is_array()) {
        for (size_t i = 0; i < value.size(); ++i) {
            if (!fits(value[i], i < shape.first_items.size() ? shape.first_items[i] : shape.later_items)) return false;
        }
        return shape.items.contains(value.size());
    }
    if (!value.is_object()) return true;
    for (const auto& [name, member] : value.items()) {
        const AllOf* schema = shape.member(name);
        if (schema == nullptr || !fits(member, *schema)) return false;
    }
    const auto is_missing = [&](const Property& one) { return one.required && !value.contains(one.name); };
    return !(shape.needs_a_property && value.empty()) &&
           std::none_of(shape.properties.begin(), shape.properties.end(), is_missing);
}

}  // namespace quern::schema
