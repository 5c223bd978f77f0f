#include "text/schema/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

namespace quern::schema {
namespace {

/// A bound's magnitude, as the digits before and after its point.
struct Decimal {
    std::string whole;
    std::string fraction;

    explicit Decimal(double magnitude) {
        std::array<char, 400> buffer{};
        char* const first = buffer.data();
        // The shortest digits that read back as this double: 0.1 is in a range that ends at 0.1.
        char* const last = std::to_chars(first, first + buffer.size(), magnitude, std::chars_format::fixed).ptr;
        char* const point = std::find(first, last, '.');
        whole.assign(first, point);
        if (point != last) fraction.assign(point + 1, last);
    }
};

/// How the digits so far compare with a bound's: below 0, 0 or above 0.
using Order = int32_t;

struct Place {
    int32_t digits = 0;  ///< since the start, or since the point
    bool after_point = false;
    bool leading_zero = false;
    Order to_lowest = 0;
    Order to_highest = 0;
    int64_t remainder = 0;

    auto operator<=>(const Place&) const = default;
};

/// Reads the digits of a number that has no sign.
class Magnitudes {
public:
    Magnitudes(double lowest, double highest, int64_t multiple_of)
        : lowest_(lowest), highest_(highest), multiple_of_(multiple_of) {}

    std::optional<Place> next(Place place, char letter) const {
        if (letter == '.') {
            if (place.after_point || place.digits == 0 || multiple_of_ > 0) return std::nullopt;
            return Place{0, true, false, at_point(place, place.to_lowest, lowest_),
                         at_point(place, place.to_highest, highest_)};
        }
        if (place.leading_zero || place.digits == most_digits) return std::nullopt;
        const auto compare = [&](Order order, const Decimal& bound) {
            const std::string& digits = place.after_point ? bound.fraction : bound.whole;
            const char theirs = place.digits < std::ssize(digits) ? digits[place.digits] : '0';
            return order != 0 ? order : letter < theirs ? -1 : letter > theirs ? 1 : 0;
        };
        place.to_lowest = compare(place.to_lowest, lowest_);
        place.to_highest = compare(place.to_highest, highest_);
        place.leading_zero = !place.after_point && place.digits == 0 && letter == '0';
        if (multiple_of_ > 0) place.remainder = (place.remainder * 10 + (letter - '0')) % multiple_of_;
        ++place.digits;
        if (place.after_point) return place;
        // Where the count of digits has decided, the order of the digits no longer matters.
        if (place.digits > std::ssize(highest_.whole)) return std::nullopt;
        if (place.digits > std::ssize(lowest_.whole)) place.to_lowest = 1;
        if (std::ssize(highest_.whole) > most_digits) place.to_highest = -1;
        return place;
    }

    bool accepts(const Place& place) const {
        return place.digits > 0 && place.remainder == 0 && at_end(place, place.to_lowest, lowest_) >= 0 &&
               at_end(place, place.to_highest, highest_) <= 0;
    }

private:
    static Order at_point(const Place& place, Order order, const Decimal& bound) {
        return place.digits == std::ssize(bound.whole) ? order : place.digits < std::ssize(bound.whole) ? -1 : 1;
    }

    static Order at_end(const Place& place, Order order, const Decimal& bound) {
        if (!place.after_point) order = at_point(place, order, bound);
        const bool bound_goes_on = std::ssize(bound.fraction) > (place.after_point ? place.digits : 0);
        return order == 0 && bound_goes_on ? -1 : order;
    }

    Decimal lowest_;
    Decimal highest_;
    int64_t multiple_of_;
};

void add_magnitudes(Dfa& dfa, int32_t start, const Magnitudes& magnitudes) {
    std::map<Place, int32_t> numbers{{Place{}, start}};
    for (std::vector<Place> pending(1); !pending.empty();) {
        const Place place = pending.back();
        pending.pop_back();
        const int32_t state = numbers[place];
        dfa.states[state].accepts = magnitudes.accepts(place);
        for (const char letter : std::string_view(".0123456789")) {
            const std::optional<Place> next = magnitudes.next(place, letter);
            if (!next) continue;
            const auto [entry, added] = numbers.emplace(*next, 0);
            if (added) {
                entry->second = dfa.add_state();
                pending.push_back(*next);
            }
            const auto code = static_cast<char32_t>(letter);
            dfa.states[state].edges.push_back({code, code, entry->second});
        }
    }
}

}  // namespace

bool NumberRange::contains(double value) const {
    return value >= lowest && value <= highest &&
           (multiple_of == 0 || std::fmod(value, static_cast<double>(multiple_of)) == 0);
}

Dfa number_spellings(const NumberRange& range) {
    constexpr double beyond_digits = 1e19;
    const auto add = [&](Dfa& dfa, int32_t start, double lowest, double highest) {
        add_magnitudes(dfa, start,
                       {std::min(lowest, beyond_digits), std::min(highest, beyond_digits), range.multiple_of});
    };
    Dfa dfa;
    if (range.lowest < 0) {
        const int32_t after_sign = dfa.add_state();
        dfa.states[0].edges.push_back({'-', '-', after_sign});
        add(dfa, after_sign, range.highest < 0 ? -range.highest : 0, -range.lowest);
    }
    if (range.highest >= 0) add(dfa, 0, range.lowest > 0 ? range.lowest : 0, std::abs(range.highest));
    return dfa;
}

}  // namespace quern::schema
