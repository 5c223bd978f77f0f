#include "chat/chat_model.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/log.h"

namespace quern {

ContextOverflow::ContextOverflow(int64_t own_prompt_tokens, int32_t own_context)
    : Error(fmt::format("This model's maximum context length is {} tokens. The request ({} tokens) exceeds the "
                        "available context size.",
                        own_context, own_prompt_tokens)),
      prompt_tokens(own_prompt_tokens),
      context(own_context) {}

ChatModel::ChatModel(const ModelFile& file, const EngineSettings& engine_settings, ChatSettings settings)
    : settings_(std::move(settings)),
      tokenizer_(file),
      prompter_(file, tokenizer_, settings_),
      grammars_(tokenizer_),
      default_schema_(settings_.json_schema.empty()
                          ? nullptr
                          : std::make_shared<Json>(parse_json(settings_.json_schema, "the JSON schema"))),
      thinking_sampling_(settings_.sampling.over(recommended_sampling(file, true))),
      plain_sampling_(settings_.sampling.over(recommended_sampling(file, false))),
      caches_(engine_settings.cache.checkpoints > 0),
      engine_(file, engine_settings),
      images_(settings_, engine_settings.vision.least_tokens, engine_.info().image_tokens) {
    if (tokenizer_.size() > engine_.info().vocabulary)
        fail("the tokenizer has {} tokens, but the model {} embeddings", tokenizer_.size(), engine_.info().vocabulary);
    // A wrong default grammar should stop the start, not each request.
    prepare({0}, {});
}

PreparedReply ChatModel::prepare(std::vector<int32_t> tokens, const ReplyOptions& options, ReplyRules rules,
                                 bool thinking) const {
    if (std::ssize(tokens) >= engine_.info().context) throw ContextOverflow(std::ssize(tokens), engine_.info().context);
    const bool own_format = options.grammar || options.schema;
    if (own_format ? options.grammar.has_value() : !settings_.grammar.empty())
        rules.gbnf = options.grammar.value_or(settings_.grammar);
    rules.schema = (own_format ? options.schema : default_schema_).get();
    const SamplingChoices choices = options.sampling.over(thinking ? thinking_sampling_ : plain_sampling_);
    const bool caches = options.use_cache.value_or(settings_.use_cache);
    return {.request = {.prompt = std::move(tokens),
                        .max_tokens = std::max(-1, choices.max_tokens.value_or(-1)),
                        .sampling = choices.decided(),
                        .end_tokens = {tokenizer_.end_tokens().begin(), tokenizer_.end_tokens().end()},
                        .ignore_end = choices.ignore_eos.value_or(false),
                        .top_probabilities = options.top_probabilities,
                        .constraint = grammars_.compile(rules),
                        .reads_cache = caches,
                        .extends_cache = caches},
            .stop = choices.stop};
}

PreparedReply ChatModel::prepare(std::vector<int32_t> tokens, const ReplyOptions& options) const {
    return prepare(std::move(tokens), options, {}, true);
}

Reasoning ChatModel::reasoning_rules(ReasoningStart start, int32_t budget) const {
    if (start == ReasoningStart::never) return {};
    std::vector<int32_t> ending =
        tokenizer_.encode(settings_.budget_message + "\n</think>\n\n", Specials::user_defined);
    return {start == ReasoningStart::open,
            tokenizer_.find("<think>"),
            {tokenizer_.find("</think>"), tokenizer_.find("<tool_call>")},
            budget,
            std::move(ending)};
}

std::vector<PromptImage> ChatModel::place_images(Prompt& prompt) const {
    std::vector<PromptImage> images;
    std::vector<int32_t>& tokens = prompt.tokens;
    const int32_t placeholder = tokenizer_.find("<|image_pad|>");
    for (const MessageImage& shown : prompt.shown) {
        const auto place =
            std::find(tokens.begin() + (images.empty() ? 0 : images.back().end()), tokens.end(), placeholder);
        PromptImage& own = images.emplace_back(images_.read(shown));
        if (place == tokens.end()) fail("the model's chat template does not show the image");
        own.position = static_cast<int32_t>(place - tokens.begin());
        const int32_t more = own.tokens() - 1;
        tokens.insert(place, more, placeholder);
        // The rest could be thousands.
        if (own.position >= engine_.info().context) throw ContextOverflow(std::ssize(tokens), engine_.info().context);
        for (Boundary& boundary : prompt.boundaries) boundary.position += boundary.position > own.position ? more : 0;
        for (MessageOrigin& origin : prompt.origins) origin.position += origin.position > own.position ? more : 0;
    }
    return images;
}

int64_t ChatModel::count_tokens(const Conversation& conversation) const {
    Prompt prompt = prompter_.prompt(conversation);
    place_images(prompt);
    return std::ssize(prompt.tokens);
}

PreparedReply ChatModel::prepare(const Conversation& conversation) const {
    Prompt prompt = prompter_.prompt(conversation);
    std::vector<PromptImage> images = place_images(prompt);
    const ToolChoice& choice = conversation.tool_choice;
    const bool may_call = choice.mode != ToolChoice::Mode::none && conversation.tools && !conversation.tools->empty();
    const CallFormat format = prompter_.chat_template().call_format();
    const ReplyRules rules{.reasoning = prompt.reasoning,
                           .tools = may_call ? conversation.tools.get() : nullptr,
                           .call_format = format,
                           .call_required = choice.mode == ToolChoice::Mode::required,
                           .call_name = choice.name,
                           .parallel_calls = choice.parallel};
    PreparedReply prepared =
        prepare(std::move(prompt.tokens), conversation.options, rules, prompt.reasoning != ReasoningStart::never);
    Request& request = prepared.request;
    request.images = std::move(images);
    request.boundaries = std::move(prompt.boundaries);
    request.origins = std::move(prompt.origins);
    request.reasoning = reasoning_rules(
        prompt.reasoning, conversation.reasoning.budget.value_or(settings_.reasoning.budget.value_or(-1)));
    // The tools stay in the prompt when none may be called, which keeps it cached.
    if (const int32_t call = tokenizer_.find("<tool_call>"); choice.mode == ToolChoice::Mode::none && call >= 0) {
        request.sampling.biases.push_back({call, -std::numeric_limits<float>::infinity()});
    }
    prepared.reasoning = settings_.extract_reasoning ? prompt.reasoning : ReasoningStart::never;
    prepared.call_format = format;
    prepared.tools = may_call ? conversation.tools : nullptr;
    prepared.single_call = !choice.parallel;
    return prepared;
}

void ChatModel::read_ahead(const Conversation& conversation, const Message& reply) {
    if (!caches_ || !settings_.idle_prefill || !conversation.options.use_cache.value_or(settings_.use_cache)) return;
    try {
        Prompt next = prompter_.next_prefix(conversation, reply);
        std::vector<PromptImage> images = place_images(next);
        engine_.submit({.prompt = std::move(next.tokens), .max_tokens = 0, .idle = true, .images = std::move(images)},
                       [](const Event&) {});
    } catch (const Error&) {
        log::debug("the next turn cannot be read ahead");
    }
}

}  // namespace quern
