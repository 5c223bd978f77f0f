#include "server/server.h"

#include <array>

#include "app/open_model.h"
#include "base/log.h"
#include "base/units.h"
#include "server/fields.h"
#include "server/guards.h"
#include "server/routes.h"

namespace quern::server {
namespace {

struct Route {
    std::string_view method;
    std::string_view path;  ///< one that ends in a slash takes one more part
    void (*handle)(const Call&);
    bool generates = false;
};

// Each is served with and without /v1.
constexpr auto routes = std::to_array<Route>({
    {"POST", "/chat/completions", chat_completions, true},
    {"POST", "/messages", messages, true},
    {"POST", "/messages/count_tokens", count_tokens},
    {"POST", "/responses", responses, true},
    {"POST", "/completion", llama_completion, true},
    {"POST", "/completions", openai_completions, true},
    {"POST", "/embeddings", embeddings, true},
    {"POST", "/tokenize", tokenize},
    {"POST", "/detokenize", detokenize},
    {"POST", "/apply-template", apply_template},
    {"POST", "/slots/", slot_action},
    {"GET", "/health", health},
    {"GET", "/api/hello", health},
    {"GET", "/models", models},
    {"GET", "/props", props},
    {"GET", "/slots", slots},
    {"GET", "/metrics", metrics},
});

const Route& find_route(std::string_view method, std::string_view path) {
    bool known = false;
    for (const Route& route : routes) {
        if (route.path.ends_with('/') ? !path.starts_with(route.path) : path != route.path) continue;
        if (route.method == (method == "HEAD" ? "GET" : method)) return route;
        known = true;
    }
    throw known ? HttpError(405, "this route does not take that method") : HttpError(404, "there is no such route");
}

/// In the words of the path's protocol.
void report(Exchange& exchange, std::string_view path, int status, const std::string& message,
            const ContextOverflow* overflow = nullptr) {
    if (status == 500) log::error("a request failed: {}", message);
    const std::map<int, const char*> types{
        {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"}, {429, "rate_limit_error"}};
    const bool anthropic = path.starts_with("/messages");
    const char* failure = anthropic ? "api_error" : status == 503 ? "unavailable_error" : "server_error";
    Json error{{"code", status},
               {"message", message},
               {"type", types.contains(status) ? types.at(status)
                        : status < 500         ? "invalid_request_error"
                                               : failure}};
    Json body;
    if (anthropic) {
        error.erase("code");
        if (overflow != nullptr)
            error["message"] = fmt::format("prompt is too long: {} tokens > {} maximum", overflow->prompt_tokens,
                                           overflow->context - 1);
        body["type"] = "error";
    } else if (overflow != nullptr) {
        error.update({{"code", "context_length_exceeded"},
                      {"type", "exceed_context_size_error"},
                      {"n_prompt_tokens", overflow->prompt_tokens},
                      {"n_ctx", overflow->context}});
    }
    body["error"] = std::move(error);
    if (status == 429 || status == 503) exchange.response_headers["Retry-After"] = "1";
    if (!exchange.started()) return exchange.respond(status, "application/json; charset=utf-8", dump(body));
    if (path == "/responses")
        return exchange.send("event: response.failed\ndata: " + dump(failed_response("server_error", message)) +
                             "\n\n");
    exchange.send((anthropic ? "event: error\ndata: " : "data: ") + dump(body) + "\n\n");
}

/// A place among the requests that run or wait.
class Place {
public:
    Place(Service& service, bool needed) : count_(needed ? &service.generating : nullptr) {
        if (count_ == nullptr || ++*count_ <= service.model.engine().info().slots + service.settings.server.queue_limit)
            return;
        --*count_;
        throw HttpError(429, "too many requests are waiting; try again shortly");
    }
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() {
        if (count_ != nullptr) --*count_;
    }

private:
    std::atomic<int32_t>* count_;
};

void handle(Exchange& exchange, const ServerSettings& settings, Service* service) {
    std::string_view path = exchange.path;
    path = path.starts_with(settings.api_prefix) ? path.substr(settings.api_prefix.size()) : "";
    if (path.ends_with('/')) path.remove_suffix(1);
    if (path == "/completions") path = "/completion";
    if (path.starts_with("/v1/")) path.remove_prefix(3);
    try {
        check_origin_and_host(exchange, settings);
        if (exchange.method == "OPTIONS") return exchange.respond(200, "text/plain", "");
        if (path != "/health") check_key(exchange, settings);
        if (service == nullptr) throw HttpError(503, "Loading model");
        const Route& route = find_route(exchange.method, path);
        const Place place(*service, route.generates);
        const std::string text = exchange.read_body();
        const Json body = text.empty() ? Json::object() : parse_json(text, "the request body");
        if (!body.is_object()) throw Error("the request body must be a JSON object");
        route.handle({exchange, *service, body});
    } catch (const ContextOverflow& overflow) {
        report(exchange, path, 400, overflow.what(), &overflow);
    } catch (const HttpError& error) {
        report(exchange, path, error.status, error.what());
    } catch (const Error& error) {
        report(exchange, path, 400, error.what());
    } catch (const Json::exception& error) {
        report(exchange, path, 400, fmt::format("the request has a field of the wrong form: {:.200}", error.what()));
    } catch (const std::exception& error) {
        report(exchange, path, 500, error.what());
    }
}

}  // namespace

void serve(const Settings& settings, const ModelFile& file) {
    std::optional<ChatModel> model;
    std::unique_ptr<Service> service;
    std::atomic<Service*> ready = nullptr;
    const HttpServer http(settings.server, [&](Exchange& exchange) { handle(exchange, settings.server, ready); });

    model.emplace(file, engine_settings(settings, file), settings.chat);
    const bool pools_mean = file.metadata().find_integer(fmt::format("{}.pooling_type", file.architecture())) == 1;
    service.reset(new Service{settings, *model, file.path(),
                              settings.server.pooling.value_or(pools_mean ? Pooling::mean : Pooling::last)});
    const EngineInfo& info = model->engine().info();
    for (const std::string& choice : info.choices) log::info("{}", choice);
    log::info("loaded {} on {} ({}) in {:.1f} s: {} tokens of context, {} slots, {}, speculation {}",
              settings.model.alias, info.device.name, info.device.description, info.load_seconds, info.context,
              info.slots, format_bytes(info.device_bytes), info.speculation);
    if (!http.is_loopback() && settings.server.api_keys.empty())
        log::warning("anyone who can reach this machine can use the server; set --api-key");
    await_stop_signal([&] {
        ready = service.get();
        log::info("server is listening on {}", http.url());
    });
    log::info("stopping");
}

}  // namespace quern::server
