#pragma once

#include "server/call.h"

namespace quern::server {

// chat_completions.cpp
void chat_completions(const Call& call);
void apply_template(const Call& call);

// messages.cpp
void messages(const Call& call);
void count_tokens(const Call& call);

// responses.cpp
void responses(const Call& call);
void input_tokens(const Call& call);

// completions.cpp
void llama_completion(const Call& call);
void openai_completions(const Call& call);
/// A token with its log probability and the best ones, as Chat Completions and llama-server both give it.
Json probabilities_json(const GeneratedToken& generated, const Tokenizer& tokenizer);
const char* finish_reason(const Reply& reply);
Json usage_json(const Reply& reply);

// tokens.cpp
void tokenize(const Call& call);
void detokenize(const Call& call);
void embeddings(const Call& call);

// status.cpp
/// The loaded model, and then the presets.
Json model_list(LoadedModel* loaded);
void props(const Call& call);
void slots(const Call& call);
void slot_action(const Call& call);
void metrics(const Call& call);

}  // namespace quern::server
