// OpenAI's Chat Completions.

#include "base/fail.h"
#include "server/content.h"
#include "server/fields.h"
#include "server/routes.h"
#include "server/tools.h"

namespace quern::server {
namespace {

using Kind = OutputEvent::Kind;

Message read_message(const Json& given, int32_t index) {
    Message message{.role = role_of(given), .call_id = text(given, "tool_call_id").value_or(""), .source = index};
    read_content(member(given, "content"), message);
    for (const char* key : {"reasoning", "reasoning_content"}) {
        if (member(given, key).is_string()) message.reasoning = given[key];
    }
    for (const Json& call : array(given, "tool_calls")) {
        if (const Json& custom = member(call, "custom"); custom.is_object() && member(call, "function").is_null()) {
            message.calls.push_back({text(call, "id").value_or(""), required_text(custom, "name"),
                                     Tools::custom_arguments(text(custom, "input").value_or(""))});
            continue;
        }
        const Json& function = object(call, "function");
        const Json& arguments = member(function, "arguments");
        message.calls.push_back({text(call, "id").value_or(""), required_text(function, "name"),
                                 arguments.is_string() ? arguments.get<std::string>()
                                 : arguments.is_null() ? ""
                                                       : arguments.dump()});
    }
    return message;
}

Conversation read_chat(const Call& call, const Tools& tools) {
    Conversation conversation = start_conversation(call.body, call.model().tokenizer());
    for (const Json& message : array(call.body, "messages")) {
        conversation.messages.push_back(read_message(message, static_cast<int32_t>(conversation.messages.size())));
    }
    tools.offer(conversation, call.body);
    ignore_if_malformed(conversation.warnings, [&] {
        conversation.add_generation_prompt = flag(call.body, "add_generation_prompt").value_or(true);
    });
    ignore_if_malformed(conversation.warnings, [&] {
        const auto format = text(call.body, "reasoning_format");
        if (!format) return;
        if (format != "none" && format != "auto" && format != "deepseek" && format != "deepseek-legacy")
            fail("'reasoning_format' must be auto, deepseek, deepseek-legacy or none");
        conversation.extract_reasoning = format != "none";
    });
    warn_of_fields(call.body, {"audio", "function_call", "functions", "moderation", "verbosity", "web_search_options"},
                   conversation);
    return conversation;
}

class ChatWriter {
public:
    ChatWriter(const Call& call, Reply& reply, const Tools& tools, bool has_probabilities)
        : call_(call), reply_(reply), tools_(tools), has_probabilities_(has_probabilities) {}

    void whole() {
        call_.follow(reply_);
        const Message& message = reply_.message();
        Json written{{"role", "assistant"},
                     {"content", message.content.empty() && !message.calls.empty() ? Json() : Json(message.content)}};
        if (!message.reasoning.empty()) written["reasoning_content"] = message.reasoning;
        for (const ToolCall& tool_call : message.calls)
            written["tool_calls"].push_back(call_json(tool_call, tool_call.arguments));
        Json result = frame("chat.completion", {{"message", std::move(written)},
                                                {"logprobs", probabilities(reply_.tokens())},
                                                {"finish_reason", finish_reason(reply_)}});
        result.update(totals());
        call_.respond(result);
    }

    void stream() {
        const bool shows_progress = flag(call_.body, "return_progress").value_or(false);
        const bool usage_apart = flag(member(call_.body, "stream_options"), "include_usage").value_or(false);
        call_.send_data(chunk({{"role", "assistant"}, {"content", nullptr}}));
        call_.follow(
            reply_, [&](const ReplyStep& step) { return send(step, shows_progress); },
            [&] { call_.send_data(chunk(Json::object())); });
        Json last = chunk(Json::object());
        last["choices"][0]["finish_reason"] = finish_reason(reply_);
        if (usage_apart) {
            call_.send_data(last);
            last["choices"] = Json::array();
        }
        last.update(totals());
        call_.send_data(last);
        call_.exchange.send("data: [DONE]\n\n");
    }

private:
    bool is_custom(const ToolCall& call) const { return tools_.origin(call.name).kind == Tools::Kind::custom; }

    Json call_json(const ToolCall& call, const std::string& arguments) const {
        if (is_custom(call))
            return {{"id", call.id},
                    {"type", "custom"},
                    {"custom", {{"name", call.name}, {"input", Tools::custom_input(arguments)}}}};
        return {{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", arguments}}}};
    }

    /// Null if the event adds nothing. A custom tool's input comes whole, at the end of its call.
    Json call_delta(const OutputEvent& event) {
        if (event.kind == Kind::call_start) return call_json(reply_.message().calls[calls_++], "");
        const ToolCall& call = reply_.message().calls[calls_ - 1];
        if (is_custom(call) != (event.kind == Kind::call_end)) return {};
        if (is_custom(call)) return {{"custom", {{"input", Tools::custom_input(call.arguments)}}}};
        return {{"function", {{"arguments", event.text}}}};
    }

    Json frame(const char* kind, Json choice) const {
        choice["index"] = 0;
        return {{"id", id_},
                {"object", kind},
                {"created", created_},
                {"model", call_.model_name()},
                {"choices", Json::array({std::move(choice)})}};
    }

    Json chunk(Json delta) const {
        return frame("chat.completion.chunk", {{"delta", std::move(delta)}, {"finish_reason", nullptr}});
    }
    Json totals() const { return {{"usage", usage_json(reply_)}, {"timings", timings_json(reply_.end()->timings)}}; }

    Json probabilities(std::span<const GeneratedToken> tokens) const {
        if (!has_probabilities_) return {};
        Json content = Json::array();
        for (const GeneratedToken& token : tokens)
            content.push_back(probabilities_json(token, call_.model().tokenizer()));
        return {{"content", std::move(content)}};
    }

    bool send(const ReplyStep& step, bool shows_progress) {
        std::vector<Json> chunks;
        for (const OutputEvent& event : step.output) {
            if (event.kind == Kind::content || event.kind == Kind::reasoning) {
                chunks.push_back(chunk({{event.kind == Kind::content ? "content" : "reasoning_content", event.text}}));
                continue;
            }
            Json part = call_delta(event);
            if (part.is_null()) continue;
            part["index"] = calls_ - 1;
            chunks.push_back(chunk({{"tool_calls", Json::array({std::move(part)})}}));
        }
        if (step.progress && shows_progress)
            chunks.emplace_back(chunk(Json::object()))["prompt_progress"] = progress_json(*step.progress);
        if (step.token && has_probabilities_) {
            if (chunks.empty()) chunks.push_back(chunk(Json::object()));
            chunks.back()["choices"][0]["logprobs"] = probabilities({&*step.token, 1});
        }
        for (const Json& ready : chunks) call_.send_data(ready);
        return !chunks.empty();
    }

    const Call& call_;
    Reply& reply_;
    const Tools& tools_;
    bool has_probabilities_;
    std::string id_ = random_id("chatcmpl-");
    int64_t created_ = unix_time();
    size_t calls_ = 0;
};

}  // namespace

void chat_completions(const Call& call) {
    const Tools tools(array(call.body, "tools"));
    const Conversation conversation = read_chat(call, tools);
    const bool streams = call.streams();
    Reply reply(call.model(), call.warn_of(call.model().prepare(conversation)));
    ChatWriter writer(call, reply, tools, conversation.options.top_probabilities >= 0);
    streams ? writer.stream() : writer.whole();
    call.model().prefill_next_turn(conversation, reply.message());
}

void apply_template(const Call& call) {
    call.respond({{"prompt", call.model().prompter().prompt(read_chat(call, Tools(array(call.body, "tools")))).text}});
}

}  // namespace quern::server
