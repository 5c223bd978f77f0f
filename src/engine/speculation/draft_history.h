#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/kv_store.h"

namespace quern {

/// Which pages of one sequence a sparse history has. It takes the prompt steps that touch an anchor or the prompt's
/// tail, and all generated tokens.
class DraftHistory {
public:
    static constexpr int32_t anchor_interval = 32768;
    static constexpr int32_t anchor_tokens = 4096;
    static constexpr int32_t tail_tokens = 256;

    static bool wants(int32_t first, int32_t end, int32_t prompt_size) {
        return first % anchor_interval < anchor_tokens || first / anchor_interval != (end - 1) / anchor_interval ||
               end > prompt_size - tail_tokens;
    }

    void skip(int32_t first, int32_t end) {
        for (int32_t page = first / page_tokens; page < ceil_div(end, page_tokens); ++page)
            marks.at(page / 8) |= 1U << page % 8;
    }

    bool has_gap(int32_t page) const { return !marks.empty() && (marks.at(page / 8) >> page % 8 & 1U) != 0; }

    /// Of the drafter's pages, those that it attends to. That of the next token is always among them.
    std::vector<int32_t> visible(std::span<const PageSet> pages, int32_t computed) const {
        std::vector<int32_t> seen;
        for (int32_t page = 0; page < std::ssize(pages); ++page) {
            if (page >= computed / page_tokens || !has_gap(page)) seen.push_back(pages[page].drafter);
        }
        return seen;
    }

    /// The sequence's pages as others may share them: without the drafter's where it has a gap.
    std::vector<PageSet> without_gaps(std::vector<PageSet> pages) const {
        for (int32_t page = 0; page < std::ssize(pages); ++page) {
            if (has_gap(page)) pages[page].drafter = no_page;
        }
        return pages;
    }

    /// A bit for each page with a gap. Snapshots hold them. Empty for a full history.
    std::vector<uint8_t> marks;
    /// What the device's table holds.
    std::vector<int32_t> mapped;
};

}  // namespace quern
