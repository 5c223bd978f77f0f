#include <atomic>
#include <csignal>
#include <iostream>

#include "app/open_model.h"
#include "base/ascii.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "base/progress_bar.h"
#include "base/system.h"
#include "base/terminal_text.h"
#include "chat/reply.h"
#include "cli/commands.h"
#include "cli/settings_flags.h"
#include "text/utf8_stream.h"

namespace quern::cli {
namespace {

std::atomic<bool> interrupted = false;

/// A model's text must not drive the terminal.
void print_text(std::FILE* stream, std::string text, bool terminal) {
    if (terminal) {
        std::erase(text, '\r');
        text = escape_controls_in_lines(text);
    }
    fmt::print(stream, "{}", text);
    std::fflush(stream);
}

void print_speed(const Timings& timings) {
    const auto rate = [](int32_t tokens, double seconds) { return seconds > 0 ? tokens / seconds : 0; };
    fmt::print(stderr, "[read {} tokens at {:.1f} tokens/s ({} cached); wrote {} at {:.1f} tokens/s]\n",
               timings.prompt_tokens, rate(timings.prompt_tokens, timings.prompt_seconds), timings.cached_tokens,
               timings.generated_tokens, rate(timings.generated_tokens - 1, timings.generation_seconds));
}

/// The answer goes to standard output, and all else to standard error.
Message answer(ChatModel& model, const Conversation& conversation) {
    Reply reply(model, model.prepare(conversation));
    std::optional<ProgressBar> bar(std::in_place, "reading the prompt", reply.prompt_tokens(),
                                   [](uint64_t count) { return std::to_string(count); });
    const bool dims = is_terminal(StandardStream::error);
    const bool to_terminal = is_terminal(StandardStream::output);
    bool thinking = false;
    const auto set_thinking = [&](bool now) {
        if (std::exchange(thinking, now) != now)
            std::fputs(now ? (dims ? "\x1b[2m" : "") : (dims ? "\x1b[0m\n\n" : "\n\n"), stderr);
    };
    interrupted = false;
    std::signal(SIGINT, [](int) { interrupted = true; });
    while (!reply.end()) {
        const ReplyStep step = reply.next(std::chrono::milliseconds(50)).value_or(ReplyStep{});
        if (step.progress && bar) bar->show(step.progress->processed);
        if (step.token) bar.reset();
        for (const OutputEvent& event : step.output) {
            set_thinking(event.kind == OutputEvent::Kind::reasoning);
            print_text(thinking ? stderr : stdout, event.text, thinking ? dims : to_terminal);
        }
        if (interrupted && !reply.end()) reply.stop(ReplyEnd::Reason::length);
    }
    std::signal(SIGINT, SIG_DFL);
    bar.reset();
    set_thinking(false);
    if (reply.end()->reason == ReplyEnd::Reason::failed) throw Error(reply.end()->detail);
    print_text(stdout, "\n", false);
    print_speed(reply.end()->timings);
    return reply.message();
}

/// The images go with the first question.
void chat(ChatModel& model, Conversation conversation, std::vector<MessageImage> images) {
    const bool terminal = is_terminal(StandardStream::input);
    if (terminal)
        fmt::print(
            stderr,
            "Running on {}. A line that ends in \\ goes on. /clear starts again, Ctrl-C stops a reply, Ctrl-D quits.\n",
            model.engine().info().devices);
    const size_t kept = conversation.messages.size();
    std::string question;
    for (std::string line; (!terminal || std::fputs("\n> ", stderr) >= 0) && std::getline(std::cin, line);) {
        if (line.ends_with('\r')) line.pop_back();
        if (line.ends_with('\\')) {
            question += line.substr(0, line.size() - 1) + "\n";
            continue;
        }
        const std::string whole = to_valid_utf8(std::exchange(question, {}) + line);
        if (whole == "/exit") return;
        if (whole == "/clear") conversation.messages.resize(kept);
        if (whole == "/clear" || trim_white_space(whole).empty()) continue;
        conversation.messages.push_back({.content = whole, .images = std::exchange(images, {})});
        try {
            Message reply = answer(model, conversation);
            model.prefill_next_turn(conversation, reply);
            conversation.messages.push_back(std::move(reply));
        } catch (const ContextOverflow& error) {
            if (!terminal) throw;
            conversation.messages.pop_back();
            fmt::print(stderr, "{} /clear starts again.\n", error.what());
        }
    }
}

}  // namespace

int run_command(Arguments arguments) {
    Settings settings;
    settings.engine.slots = 1;
    settings.engine.cache = {.checkpoints = 4, .host_bytes = 0};
    std::optional<std::string> prompt;
    std::vector<MessageImage> images;
    Conversation conversation;
    const auto set_system = [&](std::string_view text) {
        conversation.messages = {{Role::system, to_valid_utf8(text)}};
    };
    Syntax syntax{
        "quern run (-m PATH | -hf OWNER/NAME) [FLAGS]",
        "Chats in the terminal, or with -p prints one answer. Reasoning, progress and speed go to standard error.",
        {{"-p, --prompt", "TEXT", "Answer this and exit.", [&](std::string_view text) { prompt = text; }},
         {"-f, --file", "PATH", "The same from a file.",
          [&](std::string_view path) { prompt = read_text_file(std::string(path)); }},
         {"--image", "PATH", "A PNG, JPEG or WebP file to show with the first question. It may be repeated.",
          [&](std::string_view path) {
              images.push_back({0, std::make_shared<const std::string>(read_file(std::string(path))), true});
          }},
         {"-sys, --system-prompt", "TEXT", "A system message.", set_system},
         {"-sysf, --system-prompt-file", "PATH", "The same from a file.",
          [&](std::string_view path) { set_system(read_text_file(std::string(path))); }}}};
    using enum SettingGroup;
    add_settings(syntax.flags, settings, {model, compute, speculation, sampling, SettingGroup::chat, logging});
    add_foreign_flags(syntax.flags);
    parse_arguments(syntax, arguments);
    if (prompt) settings.engine.cache.checkpoints = 0;

    settings.engine.vision.required = !images.empty();
    settings.model.finds_projector = settings.model.finds_projector && !images.empty();

    const ModelFile file = open_model(settings);
    ChatModel chat_model(file, engine_settings(settings, file), settings.chat);
    for (const std::string& choice : chat_model.engine().info().choices) {
        if (chat_model.engine().info().host_layers > 0)
            log::info("{}", choice);
        else
            log::debug("{}", choice);
    }
    if (!prompt) {
        cli::chat(chat_model, std::move(conversation), std::move(images));
        return 0;
    }
    conversation.messages.push_back({.content = to_valid_utf8(*prompt), .images = std::move(images)});
    answer(chat_model, conversation);
    return 0;
}

}  // namespace quern::cli
