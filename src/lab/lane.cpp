#include "lab/lane.h"

#include <array>
#include <nlohmann/json.hpp>
#include <random>

#include "app/values.h"
#include "base/arithmetic.h"
#include "base/fail.h"
#include "lab/history.h"

namespace quern::lab {
namespace {

/// Any change to the text needs the next number.
constexpr int text_version = 1;
/// For Qwen's tokenizer on source code.
constexpr int32_t characters_per_token = 4;

constexpr std::array nouns{"account", "invoice", "shipment", "customer", "warehouse", "ledger",   "ticket",   "booking",
                           "payment", "route",   "contract", "sensor",   "report",    "schedule", "supplier", "refund",
                           "parcel",  "member",  "budget",   "vehicle",  "licence",   "survey",   "batch"};
constexpr std::array verbs{"load",   "merge",    "archive", "validate", "publish", "reconcile",
                           "expire", "estimate", "assign",  "export",   "renew"};
constexpr std::array fields{"status",   "owner",    "created_at", "amount", "region", "priority", "revision",
                            "deadline", "currency", "weight",     "label",  "source", "quota"};

// {0} is a verb, {1} and {2} are nouns, {3} and {4} are fields, and {5} is a number.
constexpr std::array functions{
    R"(def {0}_{1}s(store, {2}_id, limit={5}):
    """Returns the {1}s of one {2}, ordered by {3}."""
    rows = store.query("{1}", {2}_id={2}_id, order_by="{3}", limit=limit)
    return [row for row in rows if row.{4} is not None]
)",
    R"(def {0}_{1}({1}, {2}):
    if {1}.{3} != {2}.{3}:
        raise ValueError(f"{1} {{{1}.id}} does not match the {2}'s {3}")
    # The nightly job reads {4}, so it is copied before anything is saved.
    {1}.{4} = {2}.{4}
    log.info("%s: {0} took %d ms", {1}.id, clock.elapsed() * {5})
    return {1}
)",
    R"(async def {0}_all_{1}s(client, {2}s):
    totals = defaultdict(list)
    for attempt in range({5} % 7 + 1):
        try:
            for {2} in {2}s:
                reply = await client.get(f"/{2}s/{{{2}.id}}/{1}s")
                totals[{2}.{3}].extend(item["{4}"] for item in reply.json())
            break
        except TimeoutError:
            await sleep(2**attempt)
    return dict(totals)
)",
    R"(def test_{0}_keeps_the_{3}_of_a_{1}(store):
    {2} = store.create("{2}", {4}={5})
    {1} = store.create("{1}", {2}_id={2}.id, {3}="draft")
    result = {0}_{1}({1}, {2})
    assert result.{3} == "draft"
    assert result.{4} == {5}
)"};

}  // namespace

Lane Lane::named(std::string_view name, const std::string& model) {
    if (const size_t plus = name.find('+'); plus != std::string_view::npos) {
        const int32_t prompt = parse_int(name.substr(0, plus), 64, 1 << 20);
        const int32_t output = parse_int(name.substr(plus + 1), 2, 1 << 16);
        return {fmt::format("{}+{}", prompt, output), characters_per_token * prompt, output,
                round_up(prompt + output, 1024)};
    }
    const std::string_view known = parse_choice(name, "short|long|extended|near-capacity|recent");
    if (known == "short") return {"short", 28'000, 128, 12'288};
    if (known == "long") return {"long", 112'000, 128, 49'152};
    if (known == "extended") return {"extended", 160'000, 128, 65'536};
    if (known == "near-capacity") return {"near-capacity", 440'000, 64, 131'072};
    const Json shape = History().note("recent", model);
    if (shape.is_null())
        fail("no requests to {} are on record; they are noted when its server unloads it or stops", model);
    return named(shape.get<std::string>(), model);
}

std::string Lane::key() const {
    return fmt::format("text {}, {} characters, {} tokens out", text_version, characters, output_tokens);
}

std::string Lane::prompt() const {
    // This generator's numbers are the same in every standard library.
    std::mt19937 generator(text_version);
    const auto pick = [&](const auto& words) { return words.at(generator() % words.size()); };
    std::string text = "Here is part of a Python service.\n\n";
    for (int32_t count = 0; std::ssize(text) < characters; ++count) {
        if (count % 12 == 0) text += fmt::format("# file: service/{}_{}.py\n\n", pick(nouns), count / 12);
        const std::array words{pick(functions), pick(verbs), pick(nouns), pick(nouns), pick(fields), pick(fields)};
        text +=
            fmt::format(fmt::runtime(words[0]), words[1], words[2], words[3], words[4], words[5], generator() % 500) +
            "\n\n";
    }
    text.resize(characters);
    return text + "\n\nReview this code. Name the three worst faults, and show the corrected functions.";
}

}  // namespace quern::lab
