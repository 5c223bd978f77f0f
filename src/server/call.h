#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "app/model_host.h"
#include "chat/reply.h"
#include "server/http.h"
#include "server/inspector.h"

namespace quern::server {

/// One request, as an adapter sees it.
struct Call {
    Exchange& exchange;
    LoadedModel& service;
    const Json& body;  ///< an object
    Inspector& inspector;
    uint64_t number = 0;  ///< in the inspector

    ChatModel& model() const { return service.model; }
    const std::string& model_name() const { return service.settings.model.alias; }
    bool streams() const;

    /// Writes the warnings to the log and to a header of the response, which must not have started.
    PreparedReply warn_of(PreparedReply prepared) const;

    void respond(const Json& value, int status = 200) const;
    void send_data(const Json& value) const;
    /// Named after its `type`.
    void send_event(const Json& value) const;

    /// Runs the reply to its end. `on_step` returns whether it sent anything; `heartbeat` is called when nothing has
    /// been sent for a while. A failed reply is an HttpError.
    void follow(Reply& reply, const std::function<bool(const ReplyStep&)>& on_step,
                const std::function<void()>& heartbeat) const;
    void follow(Reply& reply) const;
};

int64_t unix_time();

/// llama-server's `timings`, with `cache_miss`.
Json timings_json(const Timings& timings);
Json progress_json(const Progress& progress);

}  // namespace quern::server
