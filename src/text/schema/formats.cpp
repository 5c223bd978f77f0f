#include "text/schema/formats.h"

#include <fmt/core.h>

#include <map>

namespace quern::schema {
namespace {

/// RFC 3339, from the year 1, since date libraries know no year 0.
std::string date_pattern() {
    const std::string year = R"((000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3}))";
    const std::string multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
    return fmt::format(R"(({0}-{1}|(\d\d{2}|{2}00)-02-29))", year, day, multiple_of_four);
}

/// Eight groups, of which `::` stands for at least one.
std::string ipv6_pattern() {
    const std::string group = "[0-9a-fA-F]{1,4}";
    const auto groups = [&](int least, int most) {
        return most == 0 ? "" : fmt::format("({0}(:{0}){{{1},{2}}})", group, least - 1, most - 1);
    };
    std::string pattern = groups(8, 8);
    for (int before = 0; before < 8; ++before)
        pattern += "|" + groups(before, before) + "::" + (before < 7 ? groups(1, 7 - before) + "?" : "");
    return pattern;
}

std::map<std::string_view, std::string> make_format_patterns() {
    const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
    const std::string clock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
    const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?";
    const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
    const std::string uri_text = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)";
    const std::string reference = uri_text + "(#" + uri_text + ")?";
    const std::string uri = "[a-zA-Z][a-zA-Z0-9+.-]*:" + reference;
    return {{"date", date_pattern()},
            {"time", time},
            {"date-time", date_pattern() + "T" + time},
            {"duration", R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + R"(|\d+W))"},
            {"email", fmt::format(R"({0}(\.{0})*@{1}(\.{1})+)", atom, label)},
            {"hostname", fmt::format(R"({0}(\.{0})*)", label)},
            {"ipv4", fmt::format(R"({0}(\.{0}){{3}})", octet)},
            {"ipv6", ipv6_pattern()},
            {"uri", uri},
            {"uri-reference", reference},
            {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"}};
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format) {
    static const std::map<std::string_view, std::string> patterns = make_format_patterns();
    const auto found = patterns.find(format);
    return found == patterns.end() ? std::nullopt : std::optional("^(" + found->second + ")$");
}

}  // namespace quern::schema
