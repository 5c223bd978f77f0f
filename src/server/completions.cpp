// Prompts without a template: llama-server's /completion and OpenAI's /v1/completions.

#include <cmath>

#include "base/fail.h"
#include "server/fields.h"
#include "server/routes.h"

namespace quern::server {
namespace {

using Reason = ReplyEnd::Reason;

std::string_view piece_of(int32_t token, const Tokenizer& tokenizer) {
    return token < tokenizer.size() ? tokenizer.piece(token) : "";
}

Json token_json(int32_t token, float log_probability, const Tokenizer& tokenizer) {
    const std::string_view piece = piece_of(token, tokenizer);
    return {{"id", token},
            {"token", piece},
            {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())},
            {"logprob", std::max(log_probability, -1e30F)}};
}

std::string text_of(const ReplyStep& step) {
    std::string joined;
    for (const OutputEvent& event : step.output) joined += event.text;
    return joined;
}

struct Completion {
    explicit Completion(const Call& call)
        : options(reply_options(call.body, call.model().tokenizer())), streams(call.streams()) {
        for (auto& tokens : prompt_list(member(call.body, "prompt"), call.model().tokenizer()))
            prompts.push_back(call.warn_of(call.model().prepare(std::move(tokens), options)));
    }

    ReplyOptions options;
    bool streams;
    std::vector<PreparedReply> prompts;
};

Json llama_part(const Call& call, const Completion& completion, size_t index, const std::string& content,
                std::span<const GeneratedToken> tokens) {
    const bool lists_tokens = completion.streams || flag(call.body, "return_tokens").value_or(false);
    Json part{{"index", index}, {"content", content}, {"tokens", Json::array()}, {"stop", false}};
    for (const GeneratedToken& token : tokens) {
        if (lists_tokens) part["tokens"].push_back(token.token);
        if (completion.options.top_probabilities >= 0)
            part["completion_probabilities"].push_back(probabilities_json(token, call.model().tokenizer()));
    }
    return part;
}

Json llama_ending(const Call& call, const Reply& reply) {
    const ReplyEnd& end = *reply.end();
    const int32_t total = reply.prompt_tokens() + end.timings.generated_tokens;
    return {{"stop", true},
            {"model", call.model_name()},
            {"tokens_predicted", end.timings.generated_tokens},
            {"tokens_evaluated", reply.prompt_tokens()},
            {"tokens_cached", total - (end.timings.generated_tokens > 0 ? 1 : 0)},
            {"truncated", end.reason == Reason::length && total >= call.model().engine().info().context},
            {"stop_type", end.reason == Reason::length        ? "limit"
                          : end.reason == Reason::stop_string ? "word"
                                                              : "eos"},
            {"stopping_word", end.detail},
            {"timings", timings_json(end.timings)}};
}

/// The older form that OpenAI's clients read, and beside it llama-server's.
Json legacy_probabilities(std::span<const GeneratedToken> tokens, const Tokenizer& tokenizer) {
    Json result = Json::object();
    for (const GeneratedToken& token : tokens) {
        Json top = Json::object();
        for (const TokenProbability& other : token.top)
            top[std::string(piece_of(other.token, tokenizer))] = other.log_probability;
        result["tokens"].push_back(piece_of(token.token, tokenizer));
        result["token_logprobs"].push_back(token.log_probability);
        result["top_logprobs"].push_back(std::move(top));
        result["content"].push_back(probabilities_json(token, tokenizer));
    }
    return result;
}

}  // namespace

Json probabilities_json(const GeneratedToken& generated, const Tokenizer& tokenizer) {
    Json result = token_json(generated.token, generated.log_probability, tokenizer);
    Json& top = result["top_logprobs"] = Json::array();
    for (const TokenProbability& other : generated.top)
        top.push_back(token_json(other.token, other.log_probability, tokenizer));
    return result;
}

const char* finish_reason(const Reply& reply) {
    return reply.end()->reason == Reason::length       ? "length"
           : reply.end()->reason == Reason::tool_calls ? "tool_calls"
                                                       : "stop";
}

Json usage_json(const Reply& reply) {
    const Timings& timings = reply.end()->timings;
    return {{"prompt_tokens", reply.prompt_tokens()},
            {"completion_tokens", timings.generated_tokens},
            {"total_tokens", reply.prompt_tokens() + timings.generated_tokens},
            {"prompt_tokens_details", {{"cached_tokens", timings.cached_tokens}}},
            {"completion_tokens_details", {{"reasoning_tokens", reply.reasoning_tokens()}}}};
}

void llama_completion(const Call& call) {
    Completion completion(call);
    const bool shows_progress = flag(call.body, "return_progress").value_or(false);
    Json results = Json::array();
    for (size_t index = 0; index < completion.prompts.size(); ++index) {
        Reply reply(call.model(), std::move(completion.prompts[index]));
        const auto send = [&](const ReplyStep& step) {
            if (!completion.streams || (!step.token && step.output.empty() && !(step.progress && shows_progress)))
                return false;
            Json part = llama_part(call, completion, index, text_of(step),
                                   step.token ? std::span(&*step.token, 1) : std::span<const GeneratedToken>());
            part.update({{"tokens_predicted", reply.tokens().size()}, {"tokens_evaluated", reply.prompt_tokens()}});
            if (step.progress) part["prompt_progress"] = progress_json(*step.progress);
            call.send_data(part);
            return true;
        };
        if (completion.streams) call.exchange.send("");
        call.follow(reply, send,
                    [&] { completion.streams ? call.send_data(llama_part(call, completion, index, "", {})) : void(); });
        Json result = completion.streams ? llama_part(call, completion, index, "", {})
                                         : llama_part(call, completion, index, reply.message().content, reply.tokens());
        result.update(llama_ending(call, reply));
        completion.streams ? call.send_data(result) : results.push_back(std::move(result));
    }
    if (!completion.streams) call.respond(results.size() == 1 ? results.front() : results);
}

void openai_completions(const Call& call) {
    if (flag(call.body, "echo").value_or(false) || !text(call.body, "suffix").value_or("").empty())
        fail("'echo' and 'suffix' are not supported");
    Completion completion(call);
    Json result{{"id", random_id("cmpl-")},
                {"object", "text_completion"},
                {"created", unix_time()},
                {"model", call.model_name()},
                {"choices", Json::array()}};
    for (size_t index = 0; index < completion.prompts.size(); ++index) {
        Reply reply(call.model(), std::move(completion.prompts[index]));
        const auto add_choice = [&](const std::string& content, std::span<const GeneratedToken> tokens,
                                    const Json& reason) {
            const bool listed = completion.options.top_probabilities >= 0 && !tokens.empty();
            if (completion.streams) result["choices"].clear();
            result["choices"].push_back(
                {{"text", content},
                 {"index", index},
                 {"finish_reason", reason},
                 {"logprobs", listed ? legacy_probabilities(tokens, call.model().tokenizer()) : Json()}});
            if (completion.streams) call.send_data(result);
        };
        const auto send = [&](const ReplyStep& step) {
            if (!completion.streams || step.progress) return false;
            add_choice(text_of(step), step.token ? std::span(&*step.token, 1) : std::span<const GeneratedToken>(), {});
            return true;
        };
        if (completion.streams) call.exchange.send("");
        call.follow(reply, send, [&] { completion.streams ? add_choice("", {}, {}) : void(); });
        Json usage = usage_json(reply);
        for (const char* key : {"prompt_tokens", "completion_tokens", "total_tokens"})
            usage[key] = usage[key].get<int64_t>() + integer(member(result, "usage"), key).value_or(0);
        result.update({{"usage", std::move(usage)}, {"timings", timings_json(reply.end()->timings)}});
        completion.streams ? add_choice("", {}, finish_reason(reply))
                           : add_choice(reply.message().content, reply.tokens(), finish_reason(reply));
    }
    completion.streams ? call.exchange.send("data: [DONE]\n\n") : call.respond(result);
}

}  // namespace quern::server
