// Routes that generate nothing: tokens and embeddings.

#include <openssl/evp.h>

#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "server/fields.h"
#include "server/routes.h"
#include "text/utf8.h"

namespace quern::server {
namespace {

std::string base64(std::span<const float> values) {
    std::string encoded(values.size_bytes() / 3 * 4 + 5, '\0');
    encoded.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(encoded.data()),
                                   reinterpret_cast<const unsigned char*>(values.data()),
                                   static_cast<int>(values.size_bytes())));
    return encoded;
}

std::vector<float> embed(const Call& call, std::vector<int32_t> tokens) {
    Engine& engine = call.model().engine();
    if (std::ssize(tokens) >= engine.info().context) throw ContextOverflow(std::ssize(tokens), engine.info().context);
    EventStream stream(engine, {.prompt = std::move(tokens), .extends_cache = false, .pooling = call.service.pooling});
    for (;; call.exchange.require_open()) {
        auto event = stream.next(std::chrono::milliseconds(20));
        Finish* finish = event ? std::get_if<Finish>(&*event) : nullptr;
        if (finish == nullptr) continue;
        if (finish->reason == Finish::Reason::failed) throw HttpError(500, finish->error);
        return std::move(finish->embedding);
    }
}

}  // namespace

void tokenize(const Call& call) {
    const Tokenizer& tokenizer = call.model().tokenizer();
    const Specials specials = flag(call.body, "parse_special").value_or(true) ? Specials::all : Specials::user_defined;
    const bool with_pieces = flag(call.body, "with_pieces").value_or(false);
    Json tokens = Json::array();
    for (const int32_t token : prompt_tokens(call.body.value("content", Json("")), tokenizer,
                                             flag(call.body, "add_special").value_or(false), specials)) {
        if (!with_pieces) {
            tokens.push_back(token);
            continue;
        }
        const std::string_view piece = tokenizer.piece(token);
        tokens.push_back({{"id", token},
                          {"piece", utf8::valid_prefix(piece) == piece.size()
                                        ? Json(piece)
                                        : Json(std::vector<uint8_t>(piece.begin(), piece.end()))}});
    }
    call.respond({{"tokens", std::move(tokens)}});
}

void detokenize(const Call& call) {
    const Tokenizer& tokenizer = call.model().tokenizer();
    call.respond(
        {{"content", tokenizer.decode(prompt_tokens(call.body.value("tokens", Json::array()), tokenizer, false))}});
}

void embeddings(const Call& call) {
    const std::string format = text(call.body, "encoding_format").value_or("float");
    if (format != "float" && format != "base64") fail("'encoding_format' must be float or base64");
    const int32_t width = call.model().engine().info().width;
    const int32_t dimensions = integer(call.body, "dimensions", 1).value_or(width);
    if (dimensions > width) fail("'dimensions' may be at most {}", width);
    Json data = Json::array();
    size_t count = 0;
    for (auto& tokens :
         prompt_list(member(call.body, call.body.contains("input") ? "input" : "content"), call.model().tokenizer())) {
        // Such a model was trained to gather the text's meaning in that token.
        const Tokenizer& tokenizer = call.model().tokenizer();
        if (tokenizer.adds_eos() && !tokens.empty() && tokens.back() != tokenizer.eos())
            tokens.push_back(tokenizer.eos());
        count += tokens.size();
        std::vector<float> vector = embed(call, std::move(tokens));
        vector.resize(dimensions);
        const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 1e-30));
        for (float& value : vector) value = static_cast<float>(value / length);
        data.push_back({{"object", "embedding"},
                        {"index", data.size()},
                        {"embedding", format == "float" ? Json(vector) : Json(base64(vector))}});
    }
    call.respond({{"object", "list"},
                  {"model", call.model_name()},
                  {"data", std::move(data)},
                  {"usage", {{"prompt_tokens", count}, {"total_tokens", count}}}});
}

}  // namespace quern::server
