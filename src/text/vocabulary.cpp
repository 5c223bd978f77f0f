#include "text/vocabulary.h"

#include "base/fail.h"
#include "formats/model_file.h"

namespace quern {
namespace {

int32_t checked_token(const Vocabulary& vocabulary, std::string_view key, int64_t token) {
    // Writers mark an absent token with -1, which some store unsigned.
    if (token == -1 || token == UINT32_MAX) return -1;
    if (token < 0 || token >= std::ssize(vocabulary.tokens)) {
        fail("{} is {}, but there are {} tokens", key, token, vocabulary.tokens.size());
    }
    return static_cast<int32_t>(token);
}

std::vector<TokenType> read_types(const Metadata& metadata, size_t tokens) {
    const auto stored = metadata.integers("tokenizer.ggml.token_type");
    if (!stored.empty() && stored.size() != tokens) {
        fail("tokenizer.ggml.token_type has {} entries for {} tokens", stored.size(), tokens);
    }
    std::vector<TokenType> types(tokens, TokenType::normal);
    for (size_t token = 0; token < stored.size(); ++token) {
        const int64_t type = stored[token];
        if (type < 0 || type > static_cast<int64_t>(TokenType::byte)) {
            fail("tokenizer.ggml.token_type gives token {} the unknown type {}", token, type);
        }
        types[token] = type == 0 ? TokenType::unused : static_cast<TokenType>(type);
    }
    return types;
}

}  // namespace

Vocabulary read_vocabulary(const ModelFile& file) {
    const Metadata& metadata = file.metadata();
    if (const auto model = metadata.text("tokenizer.ggml.model"); model != "gpt2") {
        fail("tokenizer.ggml.model is \"{}\", but only byte-level BPE (\"gpt2\") is supported", model);
    }
    const auto tokens = metadata.texts("tokenizer.ggml.tokens");
    if (tokens.empty()) fail("the model has no tokenizer.ggml.tokens");
    const auto merges = metadata.texts("tokenizer.ggml.merges");

    Vocabulary vocabulary;
    vocabulary.pre_tokenizer = metadata.find_text("tokenizer.ggml.pre").value_or("default");
    vocabulary.tokens.assign(tokens.begin(), tokens.end());
    vocabulary.types = read_types(metadata, tokens.size());
    vocabulary.merges.assign(merges.begin(), merges.end());
    const auto token_at = [&](std::string_view key) {
        return checked_token(vocabulary, key, metadata.find_integer(key).value_or(-1));
    };
    vocabulary.bos = token_at("tokenizer.ggml.bos_token_id");
    vocabulary.eos = token_at("tokenizer.ggml.eos_token_id");
    for (const char* key :
         {"tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id", "tokenizer.ggml.eos_token_ids"}) {
        for (const int64_t stored : metadata.integers(key)) {
            if (const int32_t token = checked_token(vocabulary, key, stored); token >= 0) {
                vocabulary.other_ends.push_back(token);
            }
        }
    }
    vocabulary.add_bos = metadata.find_flag("tokenizer.ggml.add_bos_token");
    vocabulary.add_eos = metadata.find_flag("tokenizer.ggml.add_eos_token").value_or(false);
    if (const auto normalizer = metadata.find_text("tokenizer.ggml.normalizer")) vocabulary.nfc = *normalizer == "nfc";
    return vocabulary;
}

}  // namespace quern
