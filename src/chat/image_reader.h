#pragma once

#include "chat/conversation.h"
#include "engine/request.h"

namespace quern {

/// Fetches, decodes and resizes what messages show. A conversation repeats its images, so their digests are kept.
/// Any thread may call it.
class ImageReader {
public:
    /// `most_tokens` is 0 without a vision encoder.
    ImageReader(const ChatSettings& settings, int32_t least_tokens, int32_t most_tokens);

    PromptImage read(const MessageImage& given) const;

private:
    class Decoder;

    std::string fetch(const std::string& url) const;

    const ChatSettings& settings_;
    /// Null without a vision encoder. Requests share it.
    std::shared_ptr<Decoder> decoder_;
};

}  // namespace quern
