// How a step goes through the devices.

#include <algorithm>
#include <utility>

#include "engine/runner.h"

namespace quern {

const Shard::Program& Runner::program(Shard& shard, Job job, const BatchShape& shape, const PassKind& kind,
                                      int32_t depth, const std::function<Pass()>& make) {
    const SegmentKey key{
        shard.model().partition.index, job, shape.kind, shape.rows, shape.spans, shape.outputs, kind, depth};
    if (const auto found = segments_.find(key); found != segments_.end()) return found->second;
    const Address page_tables = job == Job::draft ? shard.memory.draft_page_tables : shard.memory.tables.page_tables;
    return segments_.emplace(key, shard.record(make(), shape, page_tables)).first->second;
}

const Shard::Program& Runner::forward_program(Shard& shard, const PassKind& kind) {
    return program(shard, Job::forward, last_shape_, kind, 0, [&] {
        return forward_pass(shard.model(), shard.networks->drafter.get(), shard.memory.forward, kind);
    });
}

void Runner::run(Shard& shard, Job job, const BatchShape& shape, int32_t depth, const std::function<Pass()>& make) {
    shard.run(program(shard, job, shape, {}, depth, make), 0, last_rows_);
}

void Runner::submit(const Step& step) {
    last_shape_ = shape_of(step);
    gather_cells(step);
    const Drafter* drafter = step.feeds_drafter ? networks().drafter.get() : nullptr;
    const PassKind kind{
        .outputs = step.output_rows.empty() ? Outputs::none : step.outputs,
        .verifies = step.verifies(),
        .feeds_drafter = step.feeds_drafter,
        .finishes_layers = !step.output_rows.empty() || (drafter != nullptr && drafter->needs_last_layer),
        .embedded = plan_.by_tensor || !cells_.empty(),
        // A copy engine is faster for many rows.
        .reads_peers = plan_.by_tensor && group_.transport() == Transport::peer && step.kind == RowKind::generated};
    plan_.by_tensor ? pass_together(step, kind) : pass_along(step, kind);
}

void Runner::gather_cells(const Step& step) {
    cells_.clear();
    const size_t width = model().width();
    for (const BatchSpan& span : step.spans) {
        for (const PromptImage& image : images_[span.slot]) {
            const int32_t first = std::max(span.past, image.position);
            const int32_t end = std::min(span.past + span.rows, image.end());
            if (first >= end) continue;
            const auto all = image_encoder_->embeddings(image);
            cells_.push_back({span.first_row + first - span.past, all,
                              std::span(*all).subspan((first - image.position) * width, (end - first) * width)});
        }
    }
}

void Runner::embed(Shard& shard) {
    const ForwardMemory& memory = shard.memory.forward;
    run(shard, Job::embed, last_shape_, 0, [&] {
        Pass pass;
        Builder(pass, memory, memory.target, model().width()).embed(shard.model().embedding);
        return pass;
    });
    for (const Cells& cells : std::exchange(cells_, {}))
        shard.device.write(memory.target.residual + sizeof(float) * model().width() * cells.first_row,
                           std::as_bytes(cells.values));
}

void Runner::pass_along(const Step& step, const PassKind& kind) {
    const auto send = [&](int32_t from, int32_t to, uint64_t bytes, const auto& place) {
        const Transfer transfer{from, to, place(shards_[from].memory.forward), place(shards_[to].memory.forward),
                                bytes};
        group_.exchange({&transfer, 1});
    };
    const int32_t last = group_.size() - 1;
    if (last > 0 && std::ranges::any_of(step.rows, [](const BatchRow& row) { return row.token < 0; }))
        send(last, 0, draft_bytes, [](const ForwardMemory& memory) { return memory.drafts; });
    const uint64_t bytes = sizeof(float) * model().width() * step.rows.size();
    for (int32_t i = 0; i <= last; ++i) {
        Shard& shard = shards_[i];
        write_tables(shard, step);
        if (i == 0 && kind.embedded) embed(shard);
        shard.run(forward_program(shard, kind), 0, last_rows_);
        if (i == last) return;
        send(i, i + 1, bytes, [](const ForwardMemory& memory) { return memory.target.residual; });
        if (kind.feeds_drafter && shard.networks->drafter)
            send(i, i + 1, bytes, [](const ForwardMemory& memory) { return memory.drafter.residual; });
    }
}

void Runner::pass_together(const Step& step, const PassKind& kind) {
    const int32_t last = group_.size() - 1;
    const uint64_t row_bytes = sizeof(float) * model().width();
    std::vector<const Shard::Program*> programs;
    std::vector<Transfer> transfers;
    for (int32_t i = 0; i <= last; ++i) {
        programs.push_back(&forward_program(shards_[i], kind));
        write_tables(shards_[i], step);
        if (i < last)
            transfers.push_back({last, i, main().memory.forward.target.residual,
                                 shards_[i].memory.forward.target.residual, row_bytes * last_rows_});
    }
    embed(main());
    group_.exchange(transfers);
    const size_t reductions = programs[0]->size() - 1;
    const bool drafter_reads = kind.feeds_drafter && networks().drafter && networks().drafter->needs_last_layer;
    for (size_t stage = 0;; ++stage) {
        for (int32_t i = 0; i <= last; ++i) shards_[i].run(*programs[i], stage, last_rows_);
        if (stage == reductions) break;
        // After the last layer, only the outputs matter.
        const int32_t first =
            std::cmp_equal(stage + 1, model().additions()) && !drafter_reads ? std::ranges::min(step.output_rows) : 0;
        transfers.clear();
        for (int32_t from = 0; from <= last; ++from) {
            for (int32_t to = 0; to <= last; ++to) {
                if (from == to) continue;
                transfers.push_back(
                    {from, to, shards_[from].memory.forward.reduce.partials[stage % 2] + first * row_bytes,
                     kind.reads_peers ? Address{} : shards_[to].memory.forward.reduce.inbox[from] + first * row_bytes,
                     (last_rows_ - first) * row_bytes});
            }
        }
        group_.exchange(transfers);
    }
    if (kind.outputs == Outputs::logits && model().head_slice)
        gather_logits(static_cast<int32_t>(step.output_rows.size()));
}

void Runner::gather_logits(int32_t outputs) {
    const StepMemory& memory = main().memory;
    const auto gathered = [&](const Range& slice) {
        return memory.gathered_logits + sizeof(float) * capacity().logit_rows * slice.first;
    };
    std::vector<Transfer> transfers;
    for (int32_t i = 0; i + 1 < group_.size(); ++i) {
        const Range slice = *shards_[i].model().head_slice;
        transfers.push_back({i, group_.size() - 1, shards_[i].memory.forward.slice_logits, gathered(slice),
                             sizeof(float) * outputs * slice.count});
    }
    group_.exchange(transfers);
    for (const Shard& shard : shards_) {
        const Range slice = *shard.model().head_slice;
        const uint64_t bytes = sizeof(float) * slice.count;
        for (int64_t output = 0; output < outputs && bytes > 0; ++output)
            device().copy(memory.forward.logits + sizeof(float) * (output * model().vocabulary() + slice.first),
                          gathered(slice) + output * bytes, bytes);
    }
}

void Runner::keep_pace() {
    under_way_.push_back(device().fence());
    for (; std::ssize(under_way_) >= (plan_.by_tensor ? 1 : group_.size()); under_way_.pop_front())
        device().wait(under_way_.front());
}

}  // namespace quern
