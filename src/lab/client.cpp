#include "lab/client.h"

#include <chrono>
#include <random>

#include "base/fail.h"
#include "formats/hub/http.h"
#include "formats/printable.h"

namespace quern::lab {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds longest_start(900);
constexpr size_t largest_answer = size_t{64} << 20;

void post_to(const Endpoint& endpoint, const std::string& path, const Json& body,
             const std::function<void(std::string&)>& on_progress) {
    std::string url = endpoint.url.substr(0, endpoint.url.find_last_not_of('/') + 1);
    if (url.ends_with("/v1")) url.resize(url.size() - 3);
    std::string unread;
    const hub::HttpReply reply =
        hub::http_post(url + path, endpoint.key, dump(body), [&](long status, std::string_view part) {
            if (unread.append(part).size() > largest_answer) fail("the answer of {} is too long", url);
            if (status / 100 == 2) on_progress(unread);
        });
    if (reply.status / 100 != 2) fail("{} answered {}: {}", url + path, reply.status, printable(unread, 500));
}

Json chat_request(const Endpoint& endpoint, const std::string& prompt, int32_t tokens) {
    return {{"model", endpoint.model},
            {"messages", {{{"role", "user"}, {"content", prompt}}}},
            {"max_tokens", tokens},
            {"temperature", 0},
            {"seed", 42},
            {"ignore_eos", true},
            {"cache_prompt", false}};
}

/// A member's number, or 0.
double number_at(const Json& whole, const char* pointer) {
    const Json::json_pointer place(pointer);
    return whole.contains(place) && whole[place].is_number() ? whole[place].get<double>() : 0;
}

bool has_text(const Json& chunk) {
    const Json delta = chunk.value(Json::json_pointer("/choices/0/delta"), Json::object());
    return std::ranges::any_of(std::array{"content", "reasoning_content", "reasoning"}, [&](const char* key) {
        return delta.contains(key) && delta[key].is_string() && !delta[key].get<std::string>().empty();
    });
}

std::string random_key() {
    std::random_device source;
    return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

std::vector<std::string> server_arguments(const FlagValues& flag_values) {
    std::vector<std::string> arguments = arguments_of(flag_values);
    arguments.insert(arguments.begin(), "serve");
    arguments.insert(arguments.end(), {"--host", "127.0.0.1", "--port", "0", "--preset", "none", "--cache-disk", "0",
                                       "--no-idle-prefill"});
    return arguments;
}

}  // namespace

Json Endpoint::post(const std::string& path, const Json& body) const {
    std::string text;
    post_to(*this, path, body, [&](std::string& unread) { text += std::exchange(unread, {}); });
    return parse_json(text, "the server's answer");
}

Json Endpoint::time_turn(const Lane& lane, const std::string& first_line, double most_seconds) const {
    Json request = chat_request(*this, first_line + lane.prompt(), lane.output_tokens);
    request.update({{"stream", true}, {"stream_options", {{"include_usage", true}}}});
    const auto start = Clock::now();
    const auto elapsed = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
    double first = 0;
    double last = 0;
    Json totals = Json::object();
    post_to(*this, "/v1/chat/completions", request, [&](std::string& unread) {
        if (elapsed() > most_seconds) fail("dropped after {:.1f} s", elapsed());
        for (size_t end = 0; (end = unread.find('\n')) != std::string::npos; unread.erase(0, end + 1)) {
            if (!unread.starts_with("data:") || unread.find('{') > end) continue;
            const Json chunk = parse_json(std::string_view(unread).substr(5, end - 5), "the server's event");
            if (chunk.contains("error")) fail("the server failed: {}", printable(dump(chunk["error"]), 500));
            if (has_text(chunk)) last = elapsed();
            if (first == 0) first = last;
            for (const char* part : {"usage", "timings"}) {
                if (chunk.contains(part) && chunk[part].is_object()) totals[part] = chunk[part];
            }
        }
    });
    const double seconds = elapsed();
    const double read = number_at(totals, "/usage/prompt_tokens");
    const double written = number_at(totals, "/usage/completion_tokens");
    if (read < 1 || written < 2) fail("the server reported no usage, or wrote fewer than two tokens");
    if (const double cached = std::max(number_at(totals, "/usage/prompt_tokens_details/cached_tokens"),
                                       number_at(totals, "/timings/cache_n"));
        cached > 0)
        fail("the server took {} tokens from its cache, so the run is not cold", cached);
    const bool by_server = number_at(totals, "/timings/predicted_ms") > 0;
    const double reading = by_server ? number_at(totals, "/timings/prompt_ms") / 1e3 : first;
    const double writing = by_server ? number_at(totals, "/timings/predicted_ms") / 1e3 : last - first;
    if (reading <= 0 || writing <= 0) fail("the server did not stream its answer, so its phases cannot be timed");
    return {{"prompt_tokens", static_cast<int64_t>(read)},
            {"output_tokens", static_cast<int64_t>(written)},
            {"prompt_tps", read / reading},
            {"decode_tps", (written - 1) / writing},
            {"seconds", seconds},
            {"drafted", number_at(totals, "/timings/draft_n")},
            {"accepted", number_at(totals, "/timings/draft_n_accepted")},
            {"timed_by", by_server ? "server" : "client"}};
}

Json Endpoint::probabilities() const {
    Json request = chat_request(*this, Lane{"", 1000}.prompt(), 1);
    request.update({{"logprobs", true}, {"top_logprobs", 20}});
    const Json reply = post("/v1/chat/completions", request);
    Json best = Json::object();
    for (const Json& token : reply.at(Json::json_pointer("/choices/0/logprobs/content/0/top_logprobs")))
        best[token.at("id").dump()] = std::exp(token.at("logprob").get<double>());
    return best;
}

ChildServer::ChildServer(const FlagValues& flag_values)
    : endpoint_{.key = random_key()},
      process_(ChildProcess::of_this_program(server_arguments(flag_values), "LLAMA_API_KEY=" + endpoint_.key)) {
    constexpr std::string_view marker = "listening on ";
    std::string last = "it was silent for too long";
    while (const auto line = process_.read_line(longest_start)) {
        if (const size_t at = line->find(marker); at != std::string::npos) {
            endpoint_.url = line->substr(at + marker.size());
            return;
        }
        last = *line;
    }
    fail("the server did not start: {}", last);
}

Json ChildServer::describe() const {
    return endpoint_.post("/api/state", Json::object()).at("model");
}

Json ask_child(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"-o", "json"});
    ChildProcess child = ChildProcess::of_this_program(arguments);
    std::string text;
    std::string last = "it was silent for too long";
    while (const auto line = child.read_line(longest_start)) {
        // Warnings may come first.
        if (!text.empty() || *line == "{") text += *line + "\n";
        last = line->starts_with("quern: ") ? line->substr(line->find(' ') + 1) : *line;
    }
    if (text.empty()) throw Error(last);
    return parse_json(text, "a command's output");
}

}  // namespace quern::lab
