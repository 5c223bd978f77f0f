#include "engine/speculation/context_match.h"

#include <algorithm>
#include <bit>

#include "engine/request.h"

namespace quern {
namespace {

constexpr std::array priors{0.1, 0.25, 0.5, 0.75, 0.85, 0.9};

size_t class_of(int32_t length) {
    return std::bit_width(static_cast<uint32_t>(std::min(length, ContextMatch::longest))) - 1;
}

}  // namespace

void ContextMatch::update(std::span<const int32_t> tokens) {
    if (seen_ == tokens.size()) return;
    for (; seen_ < tokens.size() && length_ > 0; ++seen_) {
        const bool right = tokens[source_++] == tokens[seen_];
        acceptance_[class_of(length_)].observe(right);
        length_ = right ? std::min(length_ + 1, longest) : 0;
    }
    seen_ = tokens.size();
    if (length_ == 0) search(tokens);
}

void ContextMatch::search(std::span<const int32_t> tokens) {
    const auto end = tokens.rbegin();
    for (auto place = end + 1; length_ < longest; ++place) {
        place = std::find(place, tokens.rend(), *end);
        if (place == tokens.rend()) return;
        const auto stop = place + std::min<ptrdiff_t>(longest, tokens.rend() - place);
        const auto length = static_cast<int32_t>(std::mismatch(place, stop, end).first - place);
        if (length <= length_) continue;
        length_ = length;
        source_ = tokens.rend() - place;
    }
}

std::vector<double> ContextMatch::chances(int32_t count) const {
    std::vector<double> all;
    for (int32_t i = 0; i < count && length_ > 0; ++i) {
        const size_t length_class = class_of(length_ + i);
        all.push_back((all.empty() ? 1 : all.back()) * acceptance_[length_class].rate(priors[length_class]));
    }
    return all;
}

std::vector<int32_t> ContextMatch::drafts(std::span<const int32_t> tokens, int32_t count) const {
    std::vector<int32_t> all;
    // A match that runs into the end goes on into its length_class drafts, as a repeating text does.
    for (size_t i = source_; i < source_ + count; ++i)
        all.push_back(i < tokens.size() ? tokens[i] : all[i - tokens.size()]);
    // No image is ever generated, so any token is as wrong as its cells.
    std::ranges::replace_if(
        all, [](int32_t token) { return token >= first_image_token; }, 0);
    return all;
}

}  // namespace quern
