#include "base/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/fail.h"

namespace quern {
namespace {

/// An array or object whose end has not been read yet.
struct OpenContainer {
    std::vector<std::string> keys;
    Json::array_t values;
};

/// Json's own insertion looks through all keys so far, and copies all values whenever it grows.
Json make_object(OpenContainer& members) {
    const auto& keys = members.keys;
    std::vector<size_t> by_key(keys.size());
    std::iota(by_key.begin(), by_key.end(), 0);
    std::sort(by_key.begin(), by_key.end(), [&](size_t a, size_t b) {
        const int order = keys[a].compare(keys[b]);
        return order != 0 ? order < 0 : a < b;
    });
    std::vector<bool> repeated(keys.size());
    for (size_t first = 0, next = 1; next < by_key.size(); ++next) {
        if (keys[by_key[next]] != keys[by_key[first]]) {
            first = next;
            continue;
        }
        members.values[by_key[first]] = std::move(members.values[by_key[next]]);
        repeated[by_key[next]] = true;
    }
    Json::object_t object;
    object.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
        if (!repeated[i]) object.emplace_back(std::move(members.keys[i]), std::move(members.values[i]));
    }
    return object;
}

class DocumentBuilder {
public:
    explicit DocumentBuilder(std::string_view source) : source_(source), open_(1) {}

    Json document() { return std::move(open_.front().values.front()); }

    bool null() { return add(nullptr); }
    bool boolean(bool value) { return add(value); }
    bool number_integer(int64_t value) { return add(value); }
    bool number_unsigned(uint64_t value) { return add(value); }
    bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
    bool string(std::string& value) { return add(std::move(value)); }
    bool binary(Json::binary_t& value) { return add(std::move(value)); }

    bool start_array(size_t /*size*/) { return open(); }
    bool start_object(size_t /*size*/) { return open(); }
    bool key(std::string& name) {
        open_.back().keys.push_back(std::move(name));
        return true;
    }
    bool end_array() { return close(std::move(open_.back().values)); }
    bool end_object() { return close(make_object(open_.back())); }

    bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
        // The library's text starts with its own tag, and goes on to quote input, which may be long or not UTF-8.
        std::string_view reason = error.what();
        reason.remove_prefix(reason.find("] ") + 2);
        fail("{} is not valid JSON: {:.200}", source_, reason.substr(0, reason.find("; last read")));
    }

private:
    bool add(Json value) {
        open_.back().values.push_back(std::move(value));
        return true;
    }

    bool open() {
        if (open_.size() > max_json_depth) fail("{} is nested more than {} levels deep", source_, max_json_depth);
        open_.emplace_back();
        return true;
    }

    bool close(Json container) {
        open_.pop_back();
        return add(std::move(container));
    }

    std::string_view source_;
    std::vector<OpenContainer> open_;
};

/// The code unit of the escape at this offset, or 0 if it is no `\u`.
unsigned escaped_unit(std::string_view text, size_t offset) {
    unsigned unit = 0;
    if (offset + 6 > text.size() || !text.substr(offset).starts_with("\\u")) return 0;
    const char* end = text.data() + offset + 6;
    return std::from_chars(end - 4, end, unit, 16).ptr == end ? unit : 0;
}

/// JavaScript writes half a surrogate pair where a string was cut inside a character. JSON allows that, but the library
/// refuses it. Returns the text with U+FFFD for each, or nothing if there are none.
std::string with_whole_characters(std::string_view text) {
    const auto is_half = [&](size_t offset, unsigned half) { return (escaped_unit(text, offset) & 0xfc00U) == half; };
    constexpr unsigned high = 0xd800;
    constexpr unsigned low = 0xdc00;
    std::string mended;
    for (size_t at = text.find('\\'); at != text.npos; at = text.find('\\', at + 2)) {
        if (is_half(at, high) && is_half(at + 6, low)) {
            at += 6;
        } else if (is_half(at, high) || is_half(at, low)) {
            if (mended.empty()) mended = text;
            mended.replace(at + 2, 4, "fffd");
        }
    }
    return mended;
}

}  // namespace

std::string dump(const Json& value, int indent) {
    return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json parse_json(std::string_view text, std::string_view source) {
    const std::string mended = with_whole_characters(text);
    if (!mended.empty()) text = mended;
    DocumentBuilder builder(source);
    Json::sax_parse(text.begin(), text.end(), &builder);
    return builder.document();
}

}  // namespace quern
