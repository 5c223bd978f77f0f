#pragma once

#include "server/http.h"

namespace quern::server {

/// Refuses requests that a web page could make behind its user's back, and adds the CORS headers for allowed ones.
void check_origin_and_host(Exchange& exchange, const ServerSettings& settings);

/// The console's routes are for its own page, whatever other origins may call the rest.
void check_same_origin(const Exchange& exchange);

void check_key(const Exchange& exchange, const ServerSettings& settings);

}  // namespace quern::server
