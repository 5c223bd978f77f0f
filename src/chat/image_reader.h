#pragma once

#include <mutex>

#include "base/recent.h"
#include "chat/conversation.h"
#include "engine/request.h"

namespace quern {

/// Fetches, decodes and resizes what messages show. A conversation repeats its images, so the latest are kept. Any
/// thread may call it.
class ImageReader {
public:
    /// `most_tokens` is 0 without a vision encoder.
    ImageReader(const ChatSettings& settings, int32_t least_tokens, int32_t most_tokens);

    PromptImage read(const MessageImage& given) const;

private:
    std::string fetch(const std::string& url) const;

    const ChatSettings& settings_;
    int32_t least_tokens_;
    int32_t most_tokens_;
    mutable std::mutex mutex_;
    mutable Recent<Digest, PromptImage> recent_;
};

}  // namespace quern
