// Moving pages and states, which may be spread over the devices.

#include "engine/runner.h"

namespace quern {

void Runner::map_pages(int32_t slot, int32_t first, std::span<const int32_t> pages) {
    const uint64_t entry = uint64_t{1} * slot * capacity().pages() + first;
    for (Shard& shard : shards_)
        shard.device.write(shard.memory.tables.page_tables + entry * sizeof(int32_t), std::as_bytes(pages));
}

void Runner::map_draft_pages(int32_t slot, std::span<const int32_t> pages) {
    device().write(main().memory.draft_page_tables + sizeof(int32_t) * slot * capacity().pages(), std::as_bytes(pages));
}

Address Runner::history_marks(int32_t slot) {
    return main().memory.states[slot] + (main().memory.state_bytes - history_mark_bytes);
}

void Runner::write_history_marks(int32_t slot, std::span<const uint8_t> marks) {
    device().write(history_marks(slot), std::as_bytes(marks));
}

std::vector<uint8_t> Runner::read_history_marks(int32_t slot) {
    std::vector<uint8_t> marks(history_mark_bytes);
    device().read(history_marks(slot), std::as_writable_bytes(std::span(marks)));
    finish();
    return marks;
}

Address Runner::page_address(const Piece& piece, int32_t page) const {
    return shards_[piece.shard].caches[piece.cache].pages + page * piece.bytes;
}

void Runner::copy_page(int32_t destination, int32_t source) {
    for (const Piece& piece : page_pieces_)
        group_[piece.shard].copy(page_address(piece, destination), page_address(piece, source), piece.bytes);
}

void Runner::read_page(int32_t page, std::span<std::byte> bytes) {
    for (const Piece& piece : page_pieces_) {
        group_[piece.shard].read(page_address(piece, page), bytes.first(piece.bytes));
        bytes = bytes.subspan(piece.bytes);
    }
    group_.finish();
}

void Runner::write_page(int32_t page, std::span<const std::byte> bytes) {
    for (const Piece& piece : page_pieces_) {
        group_[piece.shard].write(page_address(piece, page), bytes.first(piece.bytes));
        bytes = bytes.subspan(piece.bytes);
    }
}

void Runner::copy_state(int32_t destination, int32_t source) {
    for (Shard& shard : shards_) {
        const StepMemory& memory = shard.memory;
        if (memory.state_bytes > 0)
            shard.device.copy(memory.states[destination], memory.states[source], memory.state_bytes);
    }
}

void Runner::read_state(int32_t state, std::span<std::byte> bytes) {
    for (const Piece& piece : state_pieces_) {
        group_[piece.shard].read(shards_[piece.shard].memory.states[state] + piece.offset, bytes.first(piece.bytes));
        bytes = bytes.subspan(piece.bytes);
    }
    group_.finish();
}

void Runner::write_state(int32_t state, std::span<const std::byte> bytes) {
    for (const Piece& piece : state_pieces_) {
        group_[piece.shard].write(shards_[piece.shard].memory.states[state] + piece.offset, bytes.first(piece.bytes));
        bytes = bytes.subspan(piece.bytes);
    }
}

}  // namespace quern
