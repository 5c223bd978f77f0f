#include "text/jinja/text.h"

#include <algorithm>

#include "text/utf8.h"

namespace quern::jinja {

Text& Text::operator+=(const Text& other) {
    for (OriginSpan span : other.spans) {
        span.begin += bytes.size();
        span.end += bytes.size();
        spans.push_back(span);
    }
    bytes += other.bytes;
    return *this;
}

Text Text::slice(size_t begin, size_t end) const {
    Text part(bytes.substr(begin, end - begin));
    auto span =
        std::partition_point(spans.begin(), spans.end(), [&](const OriginSpan& passed) { return passed.end <= begin; });
    for (; span != spans.end() && span->begin < end && begin < end; ++span) {
        part.spans.push_back(
            {std::max(span->begin, begin) - begin, std::min(span->end, end) - begin, span->message, span->specials});
    }
    return part;
}

Text Text::rewritten(std::string changed) const {
    Text result(std::move(changed));
    if (spans.empty() || result.bytes.empty()) return result;
    const auto stricter = [](const OriginSpan& a, const OriginSpan& b) { return a.specials < b.specials; };
    const OriginSpan& origin = *std::min_element(spans.begin(), spans.end(), stricter);
    result.spans.push_back({0, result.bytes.size(), origin.message, origin.specials});
    return result;
}

std::vector<size_t> Text::character_starts() const {
    std::vector<size_t> starts;
    for (size_t at = 0; at < bytes.size(); at += utf8::at(bytes, at).size) starts.push_back(at);
    starts.push_back(bytes.size());
    return starts;
}

bool is_space(char32_t code) {
    return (code >= 0x9 && code <= 0xd) || (code >= 0x1c && code <= 0x20) || code == 0x85 || code == 0xa0 ||
           code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 || code == 0x2029 || code == 0x202f ||
           code == 0x205f || code == 0x3000;
}

Text strip(const Text& text, bool left, bool right, const std::string* characters) {
    const std::string_view bytes = text.bytes;
    const auto goes = [&](size_t at) {
        const utf8::Character character = utf8::at(bytes, at);
        return characters == nullptr ? is_space(character.code)
                                     : characters->find(bytes.substr(at, character.size)) != std::string::npos;
    };
    size_t begin = 0;
    size_t end = bytes.size();
    while (left && begin < end && goes(begin)) begin += utf8::at(bytes, begin).size;
    while (right && begin < end) {
        size_t last = end - 1;
        while (last > begin && end - last < 4 && utf8::is_continuation(bytes[last])) --last;
        if (!goes(last)) break;
        end = last;
    }
    return text.slice(begin, end);
}

}  // namespace quern::jinja
