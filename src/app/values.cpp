#include "app/values.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <string>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/log.h"
#include "device/kv_layout.h"

namespace quern {
namespace {

template <class Number>
Number parse_number(std::string_view text, Number lowest, Number highest, std::string_view kind) {
    const auto digits = text.starts_with('+') ? text.substr(1) : text;
    Number value{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || end != digits.data() + digits.size() || !(value >= lowest && value <= highest)) {
        fail("expected {} from {} to {}, not '{}'", kind, lowest, highest, text);
    }
    return value;
}

std::string_view find_choice(std::string_view text, std::string_view choices) {
    for (const auto choice : split_list(choices, '|')) {
        if (ascii_upper(choice) == ascii_upper(text)) return choice;
    }
    return {};
}

}  // namespace

int32_t parse_int(std::string_view text, int32_t lowest, int32_t highest) {
    return parse_number(text, lowest, highest, "a whole number");
}

int64_t parse_long(std::string_view text, int64_t lowest, int64_t highest) {
    return parse_number(text, lowest, highest, "a whole number");
}

float parse_float(std::string_view text, float lowest, float highest) {
    return parse_number(text, lowest, highest, "a number");
}

bool parse_switch(std::string_view text) {
    if (!find_choice(text, "on|true|yes|enabled|1").empty()) return true;
    if (!find_choice(text, "off|false|no|disabled|0").empty()) return false;
    fail("expected on or off, not '{}'", text);
}

std::string_view parse_choice(std::string_view text, std::string_view choices) {
    const auto choice = find_choice(text, choices);
    if (choice.empty()) fail("expected one of {}, not '{}'", choices, text);
    return choice;
}

Products parse_products(std::string_view text) {
    const std::string_view name = parse_choice(text, "auto|bf16|int8|fp8");
    for (const Products products : {Products::bf16, Products::int8, Products::fp8}) {
        if (name == name_of(products)) return products;
    }
    return Products::automatic;
}

std::optional<bool> parse_auto_switch(std::string_view text) {
    const std::string_view name = parse_choice(text, "auto|on|off");
    return name == "auto" ? std::nullopt : std::optional(name == "on");
}

void parse_expert_cache(std::string_view text, FitSettings& settings) {
    settings.caches_experts.reset();
    settings.cached_expert_share = 0;
    if (text.ends_with('%')) {
        settings.cached_expert_share = parse_int(text.substr(0, text.size() - 1), 1, 100) / 100.0;
        return;
    }
    const std::string_view name = find_choice(text, "auto|on|off");
    if (name.empty()) fail("expected auto, on, off or a share such as 40%, not '{}'", text);
    if (name != "auto") settings.caches_experts = name == "on";
}

KernelLevel parse_kernel_level(std::string_view text) {
    const std::string_view name = parse_choice(text, "best|portable|plain");
    return name == "best" ? KernelLevel::best : name == "portable" ? KernelLevel::portable : KernelLevel::plain;
}

void parse_speculation(std::string_view text, SpeculationSettings& settings) {
    settings.drafter = DrafterKind::none;
    settings.from_context = false;
    std::set<DrafterKind> kinds;
    for (const std::string_view item : split_list(text).empty() ? std::vector{text} : split_list(text)) {
        const bool unsupported = !find_choice(item, "draft-dspark|draft-eagle3|draft-lilicorr").empty();
        if (unsupported) log::warning("Quern cannot run {} yet, and takes it as auto", item);
        const std::string_view name =
            unsupported                            ? "auto"
            : ascii_upper(item) == "DRAFT-DFLASH2" ? "draft-dflash"
            : ascii_upper(item).starts_with("NGRAM-")
                ? "ngram-simple"
                : parse_choice(item, "auto|none|draft-mtp|draft-dflash|draft-simple|ngram-simple");
        settings.from_context = settings.from_context || name == "auto" || name == "ngram-simple";
        if (name == "auto") {
            settings.drafter.reset();
            kinds.clear();
        }
        for (const DrafterKind kind : {DrafterKind::mtp, DrafterKind::dflash, DrafterKind::small_model}) {
            if (name != name_of(kind)) continue;
            kinds.insert(kind);
            settings.drafter = kind;
        }
    }
    settings.with_mtp = kinds == std::set{DrafterKind::mtp, DrafterKind::dflash};
    if (settings.with_mtp) settings.drafter = DrafterKind::dflash;
    if (kinds.size() > 1 && !settings.with_mtp)
        fail("expected at most one draft-* type, or draft-dflash with draft-mtp, not '{}'", text);
}

TensorType parse_kv_type(std::string_view text) {
    // llama.cpp has this type too. Quern's attention cannot read it, and q4_0 takes exactly as much room.
    if (ascii_upper(text) == "IQ4_NL") {
        log::warning("a cache of iq4_nl is stored as q4_0, which is as large");
        return TensorType::q4_0;
    }
    std::string names;
    for (const TensorType type : kv_types) {
        if (ascii_upper(type_info(type).name) == ascii_upper(text)) return type;
        names.append(names.empty() ? "" : "|").append(type_info(type).name);
    }
    fail("expected one of {}, not '{}'", names, text);
}

SplitSettings::Mode parse_split_mode(std::string_view text) {
    using enum SplitSettings::Mode;
    const std::string_view mode = parse_choice(text, "auto|none|layer|tensor|row");
    return mode == "auto" ? automatic : mode == "none" ? none : mode == "layer" ? layer : tensor;
}

std::vector<double> parse_shares(std::string_view text) {
    std::vector<double> shares;
    for (const auto part : split_list(text, text.find('/') == std::string_view::npos ? ',' : '/'))
        shares.push_back(parse_float(part, 0, 1e9));
    // llama.cpp writes zeros for its own choice, and for devices that are not there.
    while (!shares.empty() && shares.back() == 0) shares.pop_back();
    return shares;
}

std::string parse_devices(std::string_view text) {
    if (text == "none" || text == "auto") return text == "none" ? "CPU" : "";
    std::string names;
    for (const auto name : split_list(text, text.find('/') == std::string_view::npos ? ',' : '/'))
        names.append(names.empty() ? "" : ",").append(name);
    return names;
}

Transport parse_transport(std::string_view text) {
    const std::string_view name = parse_choice(text, "auto|peer|nccl|staged|relayed|peer-push|host-push");
    int32_t index = 0;
    while (name_of(static_cast<Transport>(index)) != name) ++index;
    return static_cast<Transport>(index);
}

std::vector<std::string_view> split_list(std::string_view text, char separator) {
    std::vector<std::string_view> parts;
    for (size_t start = 0; start < text.size();) {
        const size_t end = std::min(text.find(separator, start), text.size());
        const auto part = trim_white_space(text.substr(start, end - start));
        if (!part.empty()) parts.push_back(part);
        start = end + 1;
    }
    return parts;
}

}  // namespace quern
