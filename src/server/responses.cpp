// OpenAI's Responses. Nothing is stored, so each request carries its whole history.

#include <map>

#include "base/fail.h"
#include "server/fields.h"
#include "server/routes.h"

namespace quern::server {
namespace {

using Kind = OutputEvent::Kind;

/// Models know only flat lists of functions. A custom tool becomes a function of one string, and a namespace a prefix.
struct Tools {
    struct Origin {
        std::string name;
        std::string space;
        bool custom = false;
    };

    static std::string flat_name(const std::string& space, const std::string& name) {
        return space.empty() || space.ends_with('_') ? space + name : space + "__" + name;
    }

    void add(const Json& tool, const std::string& space) {
        const std::string type = text(tool, "type").value_or("function");
        if (type == "namespace") {
            for (const Json& inner : array(tool, "tools")) add(inner, required_text(tool, "name"));
        }
        if (type != "function" && type != "custom") return;
        const std::string name = required_text(tool, "name");
        Json parameters = object(tool, "parameters");
        if (type == "custom") {
            const auto grammar = text(member(tool, "format"), "definition");
            const Json input{{"type", "string"},
                             {"description", grammar ? "Text that follows this grammar:\n" + *grammar : "Free text."}};
            parameters = {{"type", "object"}, {"properties", {{"input", input}}}, {"required", {"input"}}};
        }
        flat.push_back(tool_json(flat_name(space, name), tool, parameters));
        origins[flat_name(space, name)] = {name, space, type == "custom"};
    }

    Json flat = Json::array();
    std::map<std::string, Origin> origins;
};

/// Reasoning, text and calls are separate items, but one message here.
Message& assistant_turn(std::vector<Message>& messages, int32_t index, bool starts_turn) {
    const bool goes_on = !messages.empty() && messages.back().role == Role::assistant &&
                         (!starts_turn || (messages.back().content.empty() && messages.back().calls.empty()));
    return goes_on ? messages.back() : messages.emplace_back(Message{.role = Role::assistant, .source = index});
}

void add_item(const Json& item, int32_t index, std::vector<Message>& messages) {
    const std::string type = text(item, "type").value_or("message");
    const std::string call_id = text(item, "call_id").value_or("");
    if (item.is_string()) {
        messages.push_back({.content = item, .source = index});
    } else if (type == "message") {
        Message& message = role_of(item) == Role::assistant
                               ? assistant_turn(messages, index, true)
                               : messages.emplace_back(Message{.role = role_of(item), .source = index});
        read_content(member(item, "content"), message);
    } else if (type == "reasoning") {
        assistant_turn(messages, index, true).reasoning +=
            content_text(member(item, member(item, "content").empty() ? "summary" : "content"));
    } else if (type == "function_call" || type == "custom_tool_call") {
        const std::string arguments = type == "function_call" ? text(item, "arguments").value_or("")
                                                              : Json{{"input", required_text(item, "input")}}.dump();
        assistant_turn(messages, index, false)
            .calls.push_back({call_id,
                              Tools::flat_name(text(item, "namespace").value_or(""), required_text(item, "name")),
                              arguments});
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
        read_content(member(item, "output"),
                     messages.emplace_back(Message{.role = Role::tool, .call_id = call_id, .source = index}));
    } else if (type == "item_reference") {
        fail("this server stores no responses; send whole items, not references");
    }
}

Conversation read_response_request(const Call& call, Tools& tools) {
    const Json& body = call.body;
    if (text(body, "previous_response_id")) fail("this server stores no responses; send the whole history in 'input'");
    if (!member(body, "input").is_string() && array(body, "input").empty()) fail("'input' is missing");
    Conversation conversation = start_conversation(body, call.model().tokenizer());
    if (auto instructions = text(body, "instructions"))
        conversation.messages.push_back({Role::system, std::move(*instructions)});
    int32_t index = 0;
    for (const Json& item : body["input"]) add_item(item, index++, conversation.messages);
    for (const Json& tool : array(body, "tools")) tools.add(tool, "");
    conversation.tools = std::make_shared<Json>(tools.flat);
    conversation.tool_choice = openai_tool_choice(body);
    if (auto schema = format_schema(member(member(body, "text"), "format")))
        conversation.options.schema = std::move(schema);
    return conversation;
}

class ResponseWriter {
public:
    ResponseWriter(const Call& call, Reply& reply, const Tools& tools)
        : call_(call), reply_(reply), tools_(tools), streams_(call.streams()) {
        response_ = {{"id", random_id("resp_")},      {"object", "response"},        {"created_at", unix_time()},
                     {"model", call.model_name()},    {"status", "in_progress"},     {"error", nullptr},
                     {"incomplete_details", nullptr}, {"parallel_tool_calls", true}, {"tool_choice", "auto"},
                     {"tools", Json::array()},        {"output", Json::array()}};
    }

    void write() {
        const auto heartbeat = [&] { send("in_progress", {{"response", response_}}); };
        send("created", {{"response", response_}});
        heartbeat();
        const auto on_step = [&](const ReplyStep& step) {
            const int64_t before = sent_;
            for (const OutputEvent& event : step.output) add(event);
            return sent_ > before;
        };
        call_.follow(reply_, on_step, heartbeat);
        const bool cut_off = reply_.end()->reason == ReplyEnd::Reason::length;
        close_item(cut_off);

        const Timings& timings = reply_.end()->timings;
        response_.update({{"status", cut_off ? "incomplete" : "completed"},
                          {"output", output_},
                          {"timings", timings_json(timings)}});
        if (cut_off) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
        response_["usage"] = {{"input_tokens", reply_.prompt_tokens()},
                              {"input_tokens_details", {{"cached_tokens", timings.cached_tokens}}},
                              {"output_tokens", timings.generated_tokens},
                              {"output_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}},
                              {"total_tokens", reply_.prompt_tokens() + timings.generated_tokens}};
        send(response_["status"], {{"response", response_}});
        if (!streams_) call_.respond(response_);
    }

private:
    void send(const std::string& type, const Json& fields) {
        if (!streams_) return;
        Json event{{"type", "response." + type}, {"sequence_number", sent_++}};
        event.update(fields);
        call_.send_event(event);
    }

    void send_about_item(const std::string& type, Json fields) {
        fields.update({{"item_id", item_["id"]}, {"output_index", output_.size()}});
        if (open_ != Kind::call_start) fields["content_index"] = 0;
        if (type.starts_with("output_text")) fields["logprobs"] = Json::array();
        send(type, fields);
    }

    std::string text_type() const { return open_ == Kind::reasoning ? "reasoning_text" : "output_text"; }

    Json part() const {
        Json result{{"type", text_type()}, {"text", text_}};
        if (open_ == Kind::content) result["annotations"] = Json::array();
        return result;
    }

    Json call_item(const ToolCall& tool_call) const {
        const auto found = tools_.origins.find(tool_call.name);
        const Tools::Origin origin = found != tools_.origins.end() ? found->second : Tools::Origin{tool_call.name};
        Json item{{"id", random_id(origin.custom ? "ctc_" : "fc_")},
                  {"type", origin.custom ? "custom_tool_call" : "function_call"},
                  {"call_id", tool_call.id},
                  {"name", origin.name},
                  {origin.custom ? "input" : "arguments", ""}};
        if (!origin.space.empty()) item["namespace"] = origin.space;
        return item;
    }

    void open_item(Kind kind) {
        close_item(false);
        open_ = kind;
        text_.clear();
        if (kind == Kind::call_start) item_ = call_item(reply_.message().calls[calls_++]);
        if (kind == Kind::reasoning)
            item_ = {{"id", random_id("rs_")},
                     {"type", "reasoning"},
                     {"summary", Json::array()},
                     {"content", Json::array()}};
        if (kind == Kind::content)
            item_ = {{"id", random_id("msg_")}, {"type", "message"}, {"role", "assistant"}, {"content", Json::array()}};
        item_["status"] = "in_progress";
        send("output_item.added", {{"output_index", output_.size()}, {"item", item_}});
        if (kind == Kind::content) send_about_item("content_part.added", {{"part", part()}});
    }

    std::string custom_input() const {
        try {
            return required_text(parse_json(text_, ""), "input");
        } catch (const Error&) {
            return text_;
        }
    }

    void close_item(bool cut_off) {
        if (!open_) return;
        if (open_ != Kind::call_start) {
            item_["content"].push_back(part());
            send_about_item(text_type() + ".done", {{"text", text_}});
            if (open_ == Kind::content) send_about_item("content_part.done", {{"part", part()}});
        } else if (item_.contains("input")) {
            item_["input"] = custom_input();
            send_about_item("custom_tool_call_input.delta", {{"delta", item_["input"]}});
            send_about_item("custom_tool_call_input.done", {{"input", item_["input"]}});
        } else {
            item_["arguments"] = text_;
            send_about_item("function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}});
        }
        item_["status"] = cut_off ? "incomplete" : "completed";
        send("output_item.done", {{"output_index", output_.size()}, {"item", item_}});
        output_.push_back(item_);
        open_.reset();
    }

    void add(const OutputEvent& event) {
        if (event.kind == Kind::call_start) return open_item(event.kind);
        if (event.kind == Kind::call_end) return close_item(false);
        if (event.kind != Kind::call_arguments && open_ != event.kind) open_item(event.kind);
        if (event.kind == Kind::reasoning) reasoning_tokens_ = reply_.tokens().size();
        text_ += event.text;
        if (!item_.contains("input"))
            send_about_item(open_ == Kind::call_start ? "function_call_arguments.delta" : text_type() + ".delta",
                            {{"delta", event.text}});
    }

    const Call& call_;
    Reply& reply_;
    const Tools& tools_;
    bool streams_;
    Json response_;
    Json output_ = Json::array();
    Json item_;
    std::optional<Kind> open_;
    std::string text_;
    size_t calls_ = 0;
    size_t reasoning_tokens_ = 0;
    int64_t sent_ = 0;
};

}  // namespace

Json failed_response(const std::string& code, const std::string& message) {
    return {{"type", "response.failed"},
            {"sequence_number", 0},
            {"response",
             {{"id", random_id("resp_")},
              {"object", "response"},
              {"created_at", unix_time()},
              {"status", "failed"},
              {"output", Json::array()},
              {"error", {{"code", code}, {"message", message}}}}}};
}

void responses(const Call& call) {
    Tools tools;
    const Conversation conversation = read_response_request(call, tools);
    try {
        Reply reply(call.model(), call.model().prepare(conversation));
        ResponseWriter(call, reply, tools).write();
        call.model().read_ahead(conversation, reply.message());
    } catch (const ContextOverflow& overflow) {
        // Codex compacts on this event, not on a status.
        if (!call.streams()) throw;
        call.send_event(failed_response("context_length_exceeded", overflow.what()));
    }
}

}  // namespace quern::server
