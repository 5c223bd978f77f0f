#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace quern {

class ModelFile;

/// The values of GGUF's `tokenizer.ggml.token_type`.
enum class TokenType : uint8_t { normal = 1, unknown = 2, control = 3, user_defined = 4, unused = 5, byte = 6 };

/// A byte-level BPE vocabulary as GGUF stores it: normal tokens and merges in GPT-2's printable alphabet, control and
/// user-defined tokens as plain text.
struct Vocabulary {
    std::string pre_tokenizer;  ///< `tokenizer.ggml.pre`
    std::vector<std::string> tokens;
    std::vector<TokenType> types;
    std::vector<std::string> merges;  ///< "left right", best first
    int32_t bos = -1;
    int32_t eos = -1;
    std::vector<int32_t> other_ends;  ///< the file's end-of-turn and end-of-message tokens
    // Where the file is silent, these two follow from the pre-tokeniser.
    std::optional<bool> add_bos;
    std::optional<bool> nfc;
    bool add_eos = false;
};

/// Fails, naming the key, if the file has no byte-level BPE vocabulary.
Vocabulary read_vocabulary(const ModelFile& file);

}  // namespace quern
