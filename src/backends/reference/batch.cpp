#include "backends/reference/batch.h"

#include <set>

#include "base/fail.h"

namespace quern::reference {

Batch::Batch(const HostDevice& device, const BatchShape& shape, const BatchTables& tables)
    : device_(device), tables_(tables) {
    const BatchCounts counts = table<const BatchCounts>(tables.counts, 1).front();
    if (counts.rows < 1 || counts.rows > shape.rows || counts.spans < 1 || counts.spans > shape.spans ||
        counts.outputs < 0 || counts.outputs > shape.outputs) {
        fail("a batch of {} rows, {} spans and {} outputs does not fit its shape of {}, {} and {}", counts.rows,
             counts.spans, counts.outputs, shape.rows, shape.spans, shape.outputs);
    }
    rows_ = table<const BatchRow>(tables.rows, counts.rows);
    spans_ = table<const BatchSpan>(tables.spans, counts.spans);
    output_rows_ = table<const int32_t>(tables.output_rows, counts.outputs);
    check_spans();
    for (const int32_t index : output_rows_) {
        if (index < 0 || index >= counts.rows) fail("output row {} is outside a batch of {}", index, counts.rows);
    }
}

int32_t Batch::page(const KvCache& cache, int32_t slot, int32_t token) const {
    if (token / page_tokens >= tables_.pages_per_slot) {
        fail("token {} is past a page table of {} pages", token, tables_.pages_per_slot);
    }
    const uint64_t entry = uint64_t{1} * slot * tables_.pages_per_slot + token / page_tokens;
    const Address page_tables = cache.page_tables ? cache.page_tables : tables_.page_tables;
    return table<const int32_t>(page_tables + entry * sizeof(int32_t), 1).front();
}

void Batch::check_alignment(Address operand) {
    if (operand.offset % address_alignment != 0) {
        fail("an operand at offset {} is not aligned to {} bytes", operand.offset, address_alignment);
    }
}

void Batch::check_spans() const {
    std::set<int32_t> slots;
    size_t covered = 0;
    int32_t index = 0;
    for (const BatchSpan& span : spans_) {
        if (span.rows < 1 || static_cast<size_t>(span.first_row) != covered || covered + span.rows > rows_.size()) {
            fail("span {} has {} rows from row {}, after {} of {}", index, span.rows, span.first_row, covered,
                 rows_.size());
        }
        if (!slots.insert(span.slot).second) fail("two spans of a batch use slot {}", span.slot);
        for (const BatchRow& member : rows_.subspan(covered, span.rows)) {
            if (member.span != index) fail("a row of span {} names span {}", index, member.span);
        }
        covered += span.rows;
        ++index;
    }
    if (covered != rows_.size()) fail("the spans cover {} of a batch's {} rows", covered, rows_.size());
}

}  // namespace quern::reference
