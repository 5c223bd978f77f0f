#include "server/call.h"

#include <set>

#include "base/log.h"
#include "formats/printable.h"
#include "server/fields.h"

namespace quern::server {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto heartbeat_interval = std::chrono::seconds(2);
constexpr auto check_interval = std::chrono::milliseconds(20);

double per_second(double count, double seconds) {
    return seconds > 0 ? count / seconds : 0;
}

/// Logs how far a long prompt has been read, if it has come far or taken long since `logged`, which is then updated.
void log_progress(const Progress& now, Progress& logged) {
    constexpr int32_t tokens_between_lines = 8192;
    constexpr double seconds_between_lines = 5;
    const bool due = now.processed - std::max(now.cached, logged.processed) >= tokens_between_lines ||
                     now.seconds - logged.seconds >= seconds_between_lines;
    if (!due || now.processed == now.total) return;
    log::info("read {} of the prompt's {} tokens, {} of them from the cache ({:.0f} tokens per second)", now.processed,
              now.total, now.cached, per_second(now.processed - now.cached, now.seconds));
    logged = now;
}

/// The first token comes of the prompt's last step, so the time of generating covers one fewer.
double generation_rate(const Timings& timings) {
    return per_second(timings.generated_tokens - 1, timings.generation_seconds);
}

/// Scripts scrape these lines from llama-server's log.
void log_timings(const Timings& timings) {
    const auto line = [](const char* label, double seconds, int32_t tokens, double rate) {
        log::info("{} = {:10.2f} ms / {:5} tokens ({:8.2f} ms per token, {:8.2f} tokens per second)", label,
                  seconds * 1e3, tokens, per_second(1e3, rate), rate);
    };
    line("prompt eval time", timings.prompt_seconds, timings.prompt_tokens,
         per_second(timings.prompt_tokens, timings.prompt_seconds));
    line("       eval time", timings.generation_seconds, timings.generated_tokens, generation_rate(timings));
    if (timings.drafted_tokens > 0)
        log::info("{} of {} drafts were accepted", timings.accepted_drafts, timings.drafted_tokens);
    if (const auto& miss = timings.cache_miss) {
        log::info("{} tokens were cached; miss: {} at token {}, message {}", timings.cached_tokens,
                  name_of(miss->reason), miss->position, miss->message);
    }
}

}  // namespace

int64_t unix_time() {
    return std::chrono::duration_cast<std::chrono::seconds>(std::chrono::system_clock::now().time_since_epoch())
        .count();
}

bool Call::streams() const {
    return flag(body, "stream").value_or(false);
}

PreparedReply Call::warn_of(PreparedReply prepared) const {
    constexpr size_t longest_warning = 2000;
    std::string line;
    for (const std::string& warning : std::set(prepared.warnings.begin(), prepared.warnings.end()))
        line += (line.empty() ? "" : "; ") + warning;
    if (!line.empty())
        log::warning("{}", exchange.response_headers["Quern-Warning"] = printable(line, longest_warning));
    return prepared;
}

void Call::respond(const Json& value, int status) const {
    exchange.respond(status, "application/json; charset=utf-8", dump(value));
}

void Call::send_data(const Json& value) const {
    exchange.send("data: " + dump(value) + "\n\n");
}

void Call::send_event(const Json& value) const {
    exchange.send("event: " + value["type"].get<std::string>() + "\ndata: " + dump(value) + "\n\n");
}

void Call::follow(Reply& reply, const std::function<bool(const ReplyStep&)>& on_step,
                  const std::function<void()>& heartbeat) const {
    Progress logged;
    for (auto last_sent = Clock::now(); !reply.end();) {
        exchange.require_open();
        const auto step = reply.next(check_interval);
        if (step) inspector.observe(number, *step);
        if (step && step->progress) log_progress(*step->progress, logged);
        if (step && on_step(*step)) last_sent = Clock::now();
        if (Clock::now() - last_sent < heartbeat_interval) continue;
        heartbeat();
        last_sent = Clock::now();
    }
    if (reply.end()->reason == ReplyEnd::Reason::failed) throw HttpError(500, reply.end()->detail);
    inspector.conclude(number, reply.end()->timings);
    log_timings(reply.end()->timings);
}

void Call::follow(Reply& reply) const {
    follow(
        reply, [](const ReplyStep&) { return true; }, [] {});
}

Json timings_json(const Timings& timings) {
    const double prompt_rate = per_second(timings.prompt_tokens, timings.prompt_seconds);
    Json result{{"cache_n", timings.cached_tokens},
                {"prompt_n", timings.prompt_tokens},
                {"prompt_ms", timings.prompt_seconds * 1e3},
                {"prompt_per_token_ms", per_second(1e3, prompt_rate)},
                {"prompt_per_second", prompt_rate},
                {"predicted_n", timings.generated_tokens},
                {"predicted_ms", timings.generation_seconds * 1e3},
                {"predicted_per_token_ms", per_second(1e3, generation_rate(timings))},
                {"predicted_per_second", generation_rate(timings)},
                {"queue_ms", timings.queue_seconds * 1e3}};
    result["draft_n"] = timings.drafted_tokens;
    result["draft_n_accepted"] = timings.accepted_drafts;
    if (const auto& miss = timings.cache_miss) {
        result["cache_miss"] = {{"reason", name_of(miss->reason)},
                                {"position", miss->position},
                                {"message", miss->message >= 0 ? Json(miss->message) : Json()}};
    }
    return result;
}

Json progress_json(const Progress& progress) {
    return {{"total", progress.total},
            {"cache", progress.cached},
            {"processed", progress.processed},
            {"time_ms", static_cast<int64_t>(progress.seconds * 1e3)}};
}

}  // namespace quern::server
