#include "server/guards.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "base/ascii.h"

namespace quern::server {
namespace {

/// In capitals, without a scheme, a port or an IPv6 address's brackets.
std::string host_name(std::string_view authority) {
    if (const size_t scheme = authority.find("://"); scheme != authority.npos) authority.remove_prefix(scheme + 3);
    return ascii_upper(authority.starts_with('[') ? authority.substr(1, authority.find(']') - 1)
                                                  : authority.substr(0, authority.find(':')));
}

bool lists(const std::vector<std::string>& allowed, std::string_view name) {
    return std::any_of(allowed.begin(), allowed.end(), [&](std::string_view entry) {
        return entry == "*" || ascii_upper(entry.substr(0, entry.find_last_not_of('/') + 1)) == ascii_upper(name);
    });
}

/// A name that a stranger can register could be pointed at this machine, which is DNS rebinding. These cannot.
bool is_private_name(const std::string& name) {
    return name.find('.') == std::string::npos || is_ip_address(name) || name.ends_with(".LOCALHOST") ||
           name.ends_with(".LOCAL") || name.ends_with(".INTERNAL") || name.ends_with(".HOME.ARPA");
}

}  // namespace

void check_origin_and_host(Exchange& exchange, const ServerSettings& settings) {
    const std::string host = exchange.header("Host");
    const std::string name = host_name(host);
    if (!is_private_name(name) && name != ascii_upper(settings.host) && !lists(settings.allowed_hosts, name)) {
        throw HttpError(403, "this Host is not allowed; name it with --allowed-hosts");
    }
    const std::string origin = exchange.header("Origin");
    if (origin.empty() || origin == "http://" + host || origin == "https://" + host) return;
    const std::string page = host_name(origin);
    const bool local = page == "LOCALHOST" || page == "127.0.0.1" || page == "::1";
    if (!lists(settings.allowed_origins, origin) && !(local && lists(settings.allowed_origins, "localhost"))) {
        throw HttpError(403, "this Origin is not allowed; name it with --cors-origins");
    }
    exchange.response_headers.insert({{"Access-Control-Allow-Origin", origin}, {"Vary", "Origin"}});
    if (exchange.method != "OPTIONS") return;
    exchange.response_headers.insert(
        {{"Access-Control-Allow-Methods", "GET, POST"},
         {"Access-Control-Allow-Headers", exchange.header("Access-Control-Request-Headers")}});
}

void check_same_origin(const Exchange& exchange) {
    const std::string origin = exchange.header("Origin");
    const std::string site = exchange.header("Sec-Fetch-Site");
    const bool foreign = !origin.empty() && origin != "http://" + exchange.header("Host") &&
                         origin != "https://" + exchange.header("Host");
    if (foreign || site == "cross-site" || site == "same-site")
        throw HttpError(403, "another page may not manage this server");
}

void check_key(const Exchange& exchange, const ServerSettings& settings) {
    const std::string authorisation = exchange.header("Authorization");
    const std::string bearer = ascii_upper(authorisation).starts_with("BEARER ") ? authorisation.substr(7) : "";
    bool accepted = settings.api_keys.empty();
    for (const std::string& given : {bearer, exchange.header("X-Api-Key")}) {
        for (const std::string& key : settings.api_keys) {
            accepted |= key.size() == given.size() && CRYPTO_memcmp(key.data(), given.data(), key.size()) == 0;
        }
    }
    if (!accepted) throw HttpError(401, "Invalid API Key");
}

}  // namespace quern::server
