#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace quern::jinja {
namespace {

constexpr int32_t deepest_value = 2 * max_json_depth;
constexpr uint64_t item_weight = 32;

}  // namespace

Value::Value(Collection collection) {
    collection.weight = item_weight;
    collection.depth = 0;
    for (const auto* members : {&collection.keys, &collection.values}) {
        for (const Value& member : *members) {
            collection.weight += member.weight();
            if (const Collection* inner = member.collection())
                collection.depth = std::max(collection.depth, inner->depth + 1);
        }
    }
    if (collection.depth > deepest_value) fail("a value is nested more than {} levels deep", deepest_value);
    held_ = std::make_shared<const Collection>(std::move(collection));
}

Value Value::list(std::vector<Value> items, bool tuple) {
    return Collection{tuple ? Collection::Kind::tuple : Collection::Kind::list, std::move(items)};
}

Value Value::from_json(const Json& json, const std::optional<OriginSpan>& origin) {
    const auto marked = [&](const std::string& bytes) {
        Text text(bytes);
        if (origin && !bytes.empty()) text.spans.push_back({0, bytes.size(), origin->message, origin->specials});
        return text;
    };
    if (json.is_null()) return None{};
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_string()) return marked(json.get_ref<const std::string&>());
    if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
        return json.get<double>();
    if (json.is_number()) return json.get<int64_t>();
    Collection collection{json.is_object() ? Collection::Kind::mapping : Collection::Kind::list};
    for (auto member = json.begin(); member != json.end(); ++member) {
        if (json.is_object()) collection.keys.emplace_back(marked(member.key()));
        collection.values.push_back(from_json(*member, origin));
    }
    return collection;
}

const Collection* Value::mapping() const {
    const Collection* items = collection();
    return items != nullptr && items->kind == Collection::Kind::mapping ? items : nullptr;
}

int64_t Value::integer() const {
    if (is<bool>()) return std::get<bool>(held_) ? 1 : 0;
    if (!is<int64_t>()) fail("expected an integer, not {}", type_name());
    return std::get<int64_t>(held_);
}

double Value::number() const {
    if (!is_number()) fail("expected a number, not {}", type_name());
    return is<double>() ? std::get<double>(held_) : static_cast<double>(integer());
}

const Text& Value::require_text() const {
    if (text() == nullptr) fail("expected a string, not {}", type_name());
    return *text();
}

bool Value::truthy() const {
    if (is_number()) return number() != 0;
    if (text() != nullptr) return !text()->bytes.empty();
    if (collection() != nullptr) return !collection()->values.empty();
    return !is<Undefined>() && !is<None>();
}

std::vector<Value> Value::items() const {
    if (collection() != nullptr) return mapping() != nullptr ? mapping()->keys : collection()->values;
    if (is<Undefined>()) return {};
    if (text() == nullptr) fail("{} cannot be iterated over", type_name());
    std::vector<Value> characters;
    const std::vector<size_t> starts = text()->character_starts();
    for (size_t i = 0; i + 1 < starts.size(); ++i) characters.emplace_back(text()->slice(starts[i], starts[i + 1]));
    return characters;
}

uint64_t Value::weight() const {
    if (text() != nullptr) return item_weight * (1 + text()->spans.size()) + text()->bytes.size();
    return collection() != nullptr ? collection()->weight : item_weight;
}

std::string_view Value::type_name() const {
    constexpr std::array names{"an undefined value", "none",   "a boolean",   "an integer", "a float",
                               "a string",           "a list", "a namespace", "a macro"};
    return mapping() != nullptr ? "a mapping" : names.at(held_.index());
}

bool Value::operator==(const Value& other) const {
    if (is_number() && other.is_number())
        return is<double>() || other.is<double>() ? number() == other.number() : integer() == other.integer();
    if (held_.index() != other.held_.index()) return false;
    if (text() != nullptr) return text()->bytes == other.text()->bytes;
    if (collection() == nullptr) return space() == other.space() && macro() == other.macro();
    const Collection& a = *collection();
    const Collection& b = *other.collection();
    if (a.kind != b.kind || a.values.size() != b.values.size()) return false;
    for (size_t i = 0; i < a.values.size(); ++i) {
        const Value* counterpart = a.keys.empty() || a.keys[i] == b.keys[i] ? &b.values[i] : b.find(a.keys[i]);
        if (counterpart == nullptr || !(a.values[i] == *counterpart)) return false;
    }
    return true;
}

bool Value::less_than(const Value& other) const {
    if (is_number() && other.is_number()) return number() < other.number();
    if (text() != nullptr && other.text() != nullptr) return text()->bytes < other.text()->bytes;
    if (collection() == nullptr || other.collection() == nullptr)
        fail("{} and {} have no order", type_name(), other.type_name());
    const auto& a = collection()->values;
    const auto& b = other.collection()->values;
    const auto [left, right] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
    return right != b.end() && (left == a.end() || left->less_than(*right));
}

const Value* Collection::find(const Value& key) const {
    const auto found = std::find(keys.begin(), keys.end(), key);
    return found == keys.end() ? nullptr : &values[found - keys.begin()];
}

const Value* Collection::find(std::string_view key) const {
    const auto found = std::find_if(keys.begin(), keys.end(), [&](const Value& stored) {
        return stored.text() != nullptr && stored.text()->bytes == key;
    });
    return found == keys.end() ? nullptr : &values[found - keys.begin()];
}

}  // namespace quern::jinja
