#include <fmt/core.h>

#include "app/values.h"
#include "base/fail.h"
#include "base/system.h"
#include "cli/commands.h"
#include "lab/history.h"
#include "lab/runs.h"

namespace quern::cli {
namespace {

void print_comparison(const Json& first, const Json& second) {
    const Json comparison = lab::compare_runs(first, second);
    fmt::print("{}{}\nThe second, as a multiple of the first:\n", lab::run_line(first), lab::run_line(second));
    for (const auto& metric : comparison.items()) {
        const Json& interval = metric.value()["interval"];
        fmt::print("  {:<11}{:.3f}, {}\n", metric.key(), metric.value()["ratio"].get<double>(),
                   interval.is_null() ? "with too few repetitions for an interval"
                                      : fmt::format("95% between {:.3f} and {:.3f}", interval[0].get<double>(),
                                                    interval[1].get<double>()));
    }
}

void upload(const Json& run, const std::string& repository, const std::string& url) {
    Json payload = lab::localmaxxing_payload(run);
    if (!repository.empty()) payload["hfId"] = repository;
    if (payload["hfId"].get<std::string>().empty())
        fail("the run does not say which model on Hugging Face it was; give --hf-id OWNER/NAME");
    const auto key = environment_variable("LOCALMAXXING_API_KEY");
    if (!key) fail("uploading needs LOCALMAXXING_API_KEY");
    fmt::print("{}\n", dump(lab::Endpoint{url, *key}.post("/api/speed-tests", payload)));
}

}  // namespace

int history_command(Arguments arguments) {
    std::string format = "text";
    std::string repository;
    std::string url = "https://www.localmaxxing.com";
    const std::vector<std::string> words =
        parse_arguments({"quern history [list [ID] | compare ID ID | delete ID | upload ID] [FLAGS]",
                         "Shows the runs of 'quern bench --lane' and 'quern tune'. Only 'upload' sends anything: one "
                         "run, to localmaxxing.",
                         {{"-o, --output", "text|csv|jsonl|localmaxxing", "For list. Default: text.",
                           [&](std::string_view v) { format = parse_choice(v, "text|csv|jsonl|localmaxxing"); }},
                          {"--hf-id", "OWNER/NAME", "For upload: the model on Hugging Face.",
                           [&](std::string_view v) { repository = v; }},
                          {"--url", "URL", "For upload: another site.", [&](std::string_view v) { url = v; }}},
                         3},
                        arguments);
    const std::string_view action = words.empty() ? "list" : parse_choice(words[0], "list|compare|delete|upload");
    if (action != "list" && words.size() != (action == "compare" ? 3U : 2U))
        fail("'{}' needs {}", action, action == "compare" ? "two ids" : "one id");
    lab::History history;
    Json runs = words.size() > 1 ? Json::array() : history.runs();
    for (size_t i = 1; i < words.size(); ++i) runs.push_back(history.run(parse_int(words[i])));
    if (action == "compare") print_comparison(runs[0], runs[1]);
    if (action == "delete") history.remove(runs[0]["id"]);
    if (action == "upload") upload(runs[0], repository, url);
    if (action == "list" && format != "text") fmt::print("{}", lab::export_runs(runs, format));
    for (size_t i = 0; action == "list" && format == "text" && i < runs.size(); ++i)
        fmt::print("{}", lab::run_line(runs[i]));
    return 0;
}

}  // namespace quern::cli
