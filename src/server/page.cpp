#include <map>

#include "server/console.h"

namespace quern::server {
namespace {

using namespace std::string_view_literals;

const std::map<std::string_view, std::string_view> files{
#include "console_files.inc"
};

}  // namespace

bool serve_page(Exchange& exchange, std::string_view path) {
    const auto found = files.find(path.empty() ? "/index.html" : path);
    if (found == files.end() || (exchange.method != "GET" && exchange.method != "HEAD")) return false;
    if (path.empty() && !exchange.path.ends_with('/')) {
        // The page's addresses are relative to it.
        exchange.response_headers["Location"] = exchange.path + "/";
        exchange.respond(302, "text/plain", "");
        return true;
    }
    const std::map<std::string_view, std::string_view> types{{".html", "text/html; charset=utf-8"},
                                                             {".css", "text/css; charset=utf-8"},
                                                             {".js", "text/javascript; charset=utf-8"},
                                                             {".svg", "image/svg+xml"}};
    exchange.response_headers.insert(
        {{"Content-Security-Policy",
          "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"},
         {"Cache-Control", "no-cache"},
         {"Referrer-Policy", "no-referrer"}});
    exchange.respond(200, types.at(found->first.substr(found->first.rfind('.'))), found->second);
    return true;
}

}  // namespace quern::server
