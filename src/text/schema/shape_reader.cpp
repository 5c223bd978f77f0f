#include "text/schema/shape_reader.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "text/schema/formats.h"

namespace quern::schema {
namespace {

constexpr size_t most_kinds_of_name = 32;
/// Constants of up to this weight are enforced even when the work is spent.
constexpr size_t heaviest_free_constants = 256;
/// Looking at text takes far less than putting it into a grammar.
constexpr size_t scanned_bytes_in_a_step = 256;
/// A counted string needs a new mask for every token, which would slow the writing of whole files.
constexpr int32_t largest_count = 4096;
/// The grammar keeps a table of a pattern's states for each character that is still due.
constexpr size_t largest_length_table = 1 << 20;

const Json& object_keyword(const Json& part, const char* name) {
    static const Json none = Json::object();
    return keyword(part, name).is_object() ? part[name] : none;
}

/// Drafts before 2020 list the first items under `items`.
const Json& first_items_of(const Json& part) {
    static const Json none = Json::array();
    const Json& given = keyword(part, keyword(part, "items").is_array() ? "items" : "prefixItems");
    return given.is_array() ? given : none;
}

void add_schema(AllOf& all, const Json& schema) {
    if (schema.is_object() ? !schema.empty() : schema == false) all.push_back(&schema);
}

}  // namespace

Shape Schemas::ShapeReader::read() {
    for (const Json* part : parts_) read_types(*part);
    // People leave out the type where other keywords imply it.
    for (const Json* part : parts_) {
        if (shape_.types == any_type && part->contains("properties")) shape_.types = object;
        if (shape_.types == any_type && part->contains("items")) shape_.types = array;
    }
    for (const Json* part : parts_) {
        for (const Json& value : *part)
            schemas_.can_afford(1 + (value.is_string() ? value.get_ref<const std::string&>().size() : 0) /
                                        scanned_bytes_in_a_step);
        read_constants(*part);
        if ((shape_.types & number) != 0) read_numbers(*part);
        if ((shape_.types & string) != 0) read_strings(*part);
        name_what_is_left(*part);
    }
    if (shape_.pattern && shape_.pattern->states.size() * shape_.characters.least > largest_length_table) {
        shape_.characters.least = 0;
        relax("minLength");
    }
    for (const Json* part : parts_) {
        if (const Json& lark = keyword(*part, lark_keyword); lark.is_string())
            read_syntax(lark.get_ref<const std::string&>());
    }
    if ((shape_.types & array) != 0) read_items();
    if ((shape_.types & object) != 0) read_properties();
    return std::move(shape_);
}

void Schemas::ShapeReader::read_types(const Json& part) {
    static const std::map<std::string, Type> known{{"null", null},     {"boolean", boolean}, {"integer", number},
                                                   {"number", number}, {"string", string},   {"array", array},
                                                   {"object", object}};
    const Json& names = keyword(part, "type");
    if (names.empty()) return;
    uint8_t types = 0;
    if (keyword(part, "nullable") == true) types = null;
    bool fractions = false;
    for (const Json& name : names) {
        std::string lower = name.is_string() ? name.get<std::string>() : name.dump();
        for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter | 0x20) : letter;
        if (!known.contains(lower)) return relax("type");
        types |= known.at(lower);
        fractions |= lower == "number";
    }
    shape_.types &= types;
    if (!fractions && shape_.numbers.multiple_of == 0) shape_.numbers.multiple_of = 1;
}

void Schemas::ShapeReader::read_constants(const Json& part) {
    const auto keep_only = [&](std::vector<const Json*> values) {
        if (shape_.constants && !schemas_.can_afford(values.size() * shape_.constants->size() / 16))
            return relax("enum");
        if (shape_.constants) {
            std::erase_if(values, [&](const Json* value) {
                return std::none_of(shape_.constants->begin(), shape_.constants->end(),
                                    [&](const Json* other) { return *other == *value; });
            });
        }
        shape_.constants = std::move(values);
    };
    // Each value that refers to a constant gets a copy of it.
    const auto affords = [&](const char* name) {
        const size_t weight = schemas_.weight_of(part[name]);
        const bool is_affordable = schemas_.can_afford(weight) || weight <= heaviest_free_constants;
        if (!is_affordable) relax(name);
        return is_affordable;
    };
    if (part.contains("const") && affords("const")) keep_only({&part["const"]});
    if (!keyword(part, "enum").is_array() || !affords("enum")) return;
    static const Json null_value;
    std::vector<const Json*> values;
    for (const Json& value : part["enum"]) values.push_back(&value);
    if (keyword(part, "nullable") == true) values.push_back(&null_value);
    keep_only(std::move(values));
}

void Schemas::ShapeReader::read_numbers(const Json& part) {
    NumberRange& range = shape_.numbers;
    // Each bound is turned into a lower one by its sign.
    const auto tightest = [&](double sign, double bound, const char* inclusive, const char* exclusive) {
        bound *= sign;
        for (const char* name : {inclusive, exclusive}) {
            if (!keyword(part, name).is_number()) continue;
            const double given = sign * part[name].get<double>();
            // In draft 4 the exclusive keyword is a flag for the other.
            const bool excludes = name == exclusive || keyword(part, exclusive) == true;
            bound = std::max(bound, excludes ? std::nextafter(given, HUGE_VAL) : given);
        }
        return sign * bound;
    };
    range.lowest = tightest(1, range.lowest, "minimum", "exclusiveMinimum");
    range.highest = tightest(-1, range.highest, "maximum", "exclusiveMaximum");

    if (!keyword(part, "multipleOf").is_number()) return;
    const double step = part["multipleOf"];
    const bool whole = step >= 1 && step <= largest_multiple_of && step == std::floor(step);
    const int64_t both = whole ? std::lcm(std::max<int64_t>(range.multiple_of, 1), static_cast<int64_t>(step)) : 0;
    if (both == 0 || both > largest_multiple_of) return relax("multipleOf");
    range.multiple_of = both;
}

void Schemas::ShapeReader::require_pattern(const std::string& pattern, const char* keyword_name) {
    std::shared_ptr<const Dfa> language = schemas_.compiled(pattern);
    if (language && shape_.pattern) {
        try {
            language = std::make_shared<Dfa>(intersection(*language, *shape_.pattern));
        } catch (const Unenforceable&) {
            language = nullptr;
        }
        if (!schemas_.can_afford(language ? language->states.size() : Dfa::most_states)) language = nullptr;
    }
    if (!language) return relax(keyword_name);
    shape_.pattern = std::move(language);
}

void Schemas::ShapeReader::narrow(Length& length, const Json& part, const char* least, const char* most) {
    const auto count = [&](const char* name) -> std::optional<int32_t> {
        if (!keyword(part, name).is_number()) return std::nullopt;
        if (part[name] >= 0 && part[name] <= largest_count) return part[name].get<int32_t>();
        relax(name);
        return std::nullopt;
    };
    if (const auto given = count(least)) length.least = std::max(length.least, *given);
    if (const auto given = count(most))
        length.most = length.most == any_length ? *given : std::min(length.most, *given);
}

void Schemas::ShapeReader::read_strings(const Json& part) {
    narrow(shape_.characters, part, "minLength", "maxLength");
    if (keyword(part, "pattern").is_string()) require_pattern(part["pattern"], "pattern");
    if (!keyword(part, "format").is_string()) return;
    const std::optional<std::string> pattern = format_pattern(part["format"].get_ref<const std::string&>());
    pattern ? require_pattern(*pattern, "format") : relax("format");
}

void Schemas::ShapeReader::read_syntax(const std::string& lark) {
    // Reading one has limits of its own, which this sum stands for.
    constexpr size_t work_of_a_grammar = most_work / 100;
    if (shape_.syntax || shape_.pattern || shape_.characters != Length{} ||
        !schemas_.can_afford(work_of_a_grammar + lark.size()))
        return relax(lark_keyword);
    try {
        const Productions productions = read_lark(lark);
        std::vector<std::shared_ptr<const Dfa>> terminals;
        for (const std::string& pattern : productions.patterns) {
            const std::shared_ptr<const Dfa>& terminal = terminals.emplace_back(schemas_.compiled(pattern));
            if (!terminal || !schemas_.can_afford(terminal->states.size())) return relax(lark_keyword);
        }
        if (!schemas_.can_afford(productions.rules.size())) return relax(lark_keyword);
        shape_.syntax = std::make_shared<ContextFree>(productions, std::move(terminals));
    } catch (const Unenforceable&) {
        relax(lark_keyword);
    }
}

void Schemas::ShapeReader::read_items() {
    for (const Json* part : parts_) {
        narrow(shape_.items, *part, "minItems", "maxItems");
        shape_.first_items.resize(std::max(shape_.first_items.size(), first_items_of(*part).size()));
    }
    for (const Json* part : parts_) {
        const Json& first = first_items_of(*part);
        const Json& later = keyword(*part, keyword(*part, "items").is_array() ? "additionalItems" : "items");
        for (size_t i = 0; i < shape_.first_items.size(); ++i)
            add_schema(shape_.first_items[i], i < first.size() ? first[i] : later);
        add_schema(shape_.later_items, later);
    }
}

void Schemas::ShapeReader::add_member_schemas(const Json& part, const std::string* name,
                                              const std::set<std::string>& matched, AllOf& value) {
    bool covered = false;
    for (const auto& [pattern, schema] : object_keyword(part, "patternProperties").items()) {
        const std::shared_ptr<const Dfa> names = schemas_.compiled(pattern);
        if (!names) relax("patternProperties");
        const bool matches = names && (name != nullptr ? names->matches(*name) : matched.contains(pattern));
        if (matches) add_schema(value, schema);
        // Any name may match a pattern that is not understood.
        covered |= matches || !names;
    }
    if (name != nullptr) {
        const Json& listed = object_keyword(part, "properties");
        if (const auto found = listed.find(*name); found != listed.end()) return add_schema(value, *found);
    }
    if (!covered) add_schema(value, keyword(part, "additionalProperties"));
}

void Schemas::ShapeReader::read_properties() {
    // Looking a name up takes time in proportion to their number.
    constexpr size_t most_properties = 4096;
    const auto admit_any_members = [&] {
        shape_.properties.clear();
        shape_.other_properties = {{nullptr, {}, true}};
        relax("properties");
    };
    size_t name_bytes = 0;
    for (const Json* part : parts_) {
        for (const auto& [name, schema] : object_keyword(*part, "properties").items()) name_bytes += name.size();
        if (part->contains("required")) schemas_.can_afford(schemas_.weight_of((*part)["required"]));
    }
    if (!schemas_.can_afford(name_bytes / copied_bytes_in_a_step)) return admit_any_members();
    std::map<std::string, size_t> places;
    const auto list = [&](const std::string& name, bool required) {
        const auto [place, added] = places.emplace(name, places.size());
        if (added) shape_.properties.push_back({name});
        shape_.properties[place->second].required |= required;
    };
    for (const Json* part : parts_) {
        for (const auto& [name, schema] : object_keyword(*part, "properties").items()) list(name, false);
        shape_.needs_a_property |= keyword(*part, "minProperties").is_number() && (*part)["minProperties"] >= 1;
    }
    const bool describes_members = !shape_.properties.empty();
    for (const Json* part : parts_) {
        for (const Json& name : keyword(*part, "required")) {
            if (name.is_string()) list(name, true);
        }
    }
    if (places.size() > most_properties || !schemas_.can_afford(places.size() * parts_.size()))
        return admit_any_members();
    for (Property& property : shape_.properties) {
        for (const Json* part : parts_) add_member_schemas(*part, &property.name, {}, property.value);
    }
    try {
        read_other_properties();
    } catch (const Unenforceable&) {
        shape_.other_properties = {{nullptr, {}, true}};
        relax("additionalProperties");
    }
    const bool invites = std::any_of(shape_.other_properties.begin(), shape_.other_properties.end(),
                                     [](const OtherProperties& other) { return other.invited; });
    if (describes_members || invites) return;
    for (OtherProperties& other : shape_.other_properties) other.invited = true;
    for (const Json* part : parts_) shape_.lists_no_properties |= part->contains("properties");
}

void Schemas::ShapeReader::read_other_properties() {
    // Names are sorted into kinds by the patterns that they match.
    struct Kind {
        std::shared_ptr<const Dfa> names;
        std::set<std::string> matched;
    };
    const auto narrowed = [&](const std::shared_ptr<const Dfa>& names, const Dfa& by) {
        auto both = std::make_shared<const Dfa>(names ? intersection(*names, by) : by);
        if (!schemas_.can_afford(both->states.size())) throw Unenforceable("it takes too long to compile");
        return both;
    };
    std::vector<Kind> kinds(1);
    bool invited = false;
    for (const Json* part : parts_) {
        invited |= part->contains("additionalProperties");
        const Json& names = keyword(*part, "propertyNames");
        for (const auto& [name, value] : object_keyword(*part, "propertyNames").items()) {
            if (name != "type" && name != "pattern" && name != "description") relax("propertyNames");
        }
        if (keyword(names, "pattern").is_string()) {
            const std::shared_ptr<const Dfa> language = schemas_.compiled(names["pattern"]);
            if (!language) relax("propertyNames");
            for (Kind& kind : kinds) kind.names = language ? narrowed(kind.names, *language) : kind.names;
            for (const Property& property : shape_.properties) {
                if (language && !language->matches(property.name)) relax("propertyNames");
            }
        }
        for (const auto& [pattern, schema] : object_keyword(*part, "patternProperties").items()) {
            const std::shared_ptr<const Dfa> language = schemas_.compiled(pattern);
            invited |= !language;
            if (!language) continue;
            for (size_t i = kinds.size(); i-- > 0;) {
                Kind inside{narrowed(kinds[i].names, *language), kinds[i].matched};
                inside.matched.insert(pattern);
                kinds[i].names = narrowed(kinds[i].names, complement(*language));
                kinds.push_back(std::move(inside));
            }
            std::erase_if(kinds, [](const Kind& kind) { return kind.names->is_empty(); });
            if (kinds.size() > most_kinds_of_name) throw Unenforceable("too many patterns overlap");
        }
    }
    for (const Kind& kind : kinds) {
        OtherProperties other{kind.names, {}, invited || !kind.matched.empty()};
        for (const Json* part : parts_) add_member_schemas(*part, nullptr, kind.matched, other.value);
        if (std::none_of(other.value.begin(), other.value.end(), [](const Json* schema) { return *schema == false; }))
            shape_.other_properties.push_back(std::move(other));
    }
}

void Schemas::ShapeReader::name_what_is_left(const Json& part) {
    static const std::map<std::string, uint8_t> types_concerned{{"$dynamicRef", any_type},
                                                                {"$recursiveRef", any_type},
                                                                {"not", any_type},
                                                                {"if", any_type},
                                                                {"contains", array},
                                                                {"uniqueItems", array},
                                                                {"unevaluatedItems", array},
                                                                {"dependencies", object},
                                                                {"dependentRequired", object},
                                                                {"dependentSchemas", object},
                                                                {"maxProperties", object},
                                                                {"minProperties", object},
                                                                {"unevaluatedProperties", object}};
    for (const auto& [name, value] : part.items()) {
        const auto found = types_concerned.find(name);
        const bool is_met = (name == "uniqueItems" && value == false) || (name == "minProperties" && value <= 1);
        if (found != types_concerned.end() && (found->second & shape_.types) != 0 && !is_met) relax(name);
    }
}

}  // namespace quern::schema
