#include "text/grammar/free_text.h"

#include <algorithm>
#include <optional>
#include <set>

namespace quern::grammar {
namespace {

constexpr std::string_view gap_bytes = " \t\r\n";
/// Bounded, or a model could go on with white space for ever.
constexpr int32_t widest_gap = 8;

/// Follows text through some stops. A state lists the places, in all the stops joined, up to which it matches.
class StopMatcher {
public:
    explicit StopMatcher(const std::vector<std::string>& stops) {
        for (const std::string& stop : stops) {
            starts_.push_back(static_cast<int32_t>(joined_.size()));
            joined_.append(stop).push_back('\0');
        }
    }

    /// Empty if the text completes a stop.
    std::optional<Rules::Key> after(Rules::Key state, std::string_view text) const {
        for (const char byte : text) {
            std::set<int32_t> next;
            for (int32_t place : with_starts(std::move(state))) {
                if (joined_[place] == ' ' && gap_bytes.find(byte) != std::string_view::npos) next.insert(place);
                if (joined_[place] == ' ') ++place;
                if (joined_[place] != byte) continue;
                if (joined_[place + 1] == '\0') return std::nullopt;
                next.insert(place + 1);
            }
            state = Rules::Key(next.begin(), next.end());
        }
        return state;
    }

    /// Every other byte leads to the empty state.
    std::set<char> awaited(const Rules::Key& state) const {
        std::set<char> bytes;
        for (const int32_t place : with_starts(state)) {
            if (joined_[place] == ' ') bytes.insert(gap_bytes.begin(), gap_bytes.end());
            bytes.insert(joined_[joined_[place] == ' ' ? place + 1 : place]);
        }
        bytes.erase('\0');
        return bytes;
    }

private:
    Rules::Key with_starts(Rules::Key state) const {
        state.insert(state.end(), starts_.begin(), starts_.end());
        return state;
    }

    std::string joined_;
    std::vector<int32_t> starts_;
};

}  // namespace

Sequence free_text(Rules& rules, const std::vector<std::string>& stops, std::vector<Exit> exits,
                   std::string_view before) {
    StopMatcher made(stops);
    Rules::Key start = made.after({}, before).value_or(Rules::Key());
    std::vector<Sequence> rests;
    for (Exit& exit : exits) {
        exit.rest = rules.any_of({exit.rest});
        rests.push_back(exit.rest);
    }
    auto expand = [&rules, matcher = std::move(made), ways = std::move(exits)](const Rules::Key& state,
                                                                               const Rules::Next& next) {
        std::vector<Sequence> alternatives;
        for (const Exit& exit : ways) {
            if (matcher.after(state, exit.beginning)) alternatives.push_back(exit.rest);
        }
        ByteSet others = ~ByteSet();
        for (const char byte : matcher.awaited(state)) {
            others.reset(static_cast<uint8_t>(byte));
            if (auto reached = matcher.after(state, {&byte, 1}))
                alternatives.push_back(text({&byte, 1}) + next(std::move(*reached)));
        }
        alternatives.push_back(Sequence{rules.byte_set(others)} + next({}));
        return alternatives;
    };
    return rules.machine(std::move(start), std::move(expand), rules.any_of(rests));
}

Sequence spaced(Rules& rules, std::string_view pattern) {
    ByteSet white;
    for (const char byte : gap_bytes) white.set(static_cast<uint8_t>(byte));
    const Sequence gap = rules.repeat({rules.byte_set(white)}, 0, widest_gap);
    Sequence result;
    for (const char byte : pattern) result = std::move(result) + (byte == ' ' ? gap : text({&byte, 1}));
    return result;
}

}  // namespace quern::grammar
