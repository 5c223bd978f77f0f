#include "engine/runner.h"

#include <algorithm>

#include "base/fail.h"

namespace quern {
namespace {

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& values) {
    return std::as_bytes(std::span(values));
}

/// An image's cells count by row and column, and it takes only as many positions as its longer side.
BatchRow among_images(BatchRow row, std::span<const PromptImage> images) {
    const int32_t index = row.position[0];
    int32_t saved = 0;
    for (const PromptImage& own : images) {
        if (index < own.position) break;
        const int32_t start = own.position - saved;
        const int32_t cell = index - own.position;
        if (index < own.end()) return {0, row.span, {start, start + cell / own.columns, start + cell % own.columns}};
        saved += own.tokens() - std::max(own.rows, own.columns);
    }
    return {row.token, row.span, {index - saved, index - saved, index - saved}};
}

}  // namespace

void Step::add_span(int32_t slot, int32_t past, std::span<const int32_t> tokens, int32_t output_count) {
    const auto span = static_cast<int32_t>(spans.size());
    spans.push_back({static_cast<int32_t>(rows.size()), static_cast<int32_t>(tokens.size()), past, slot});
    for (const int32_t token : tokens) {
        rows.push_back({token, span, {past, past, past}});
        ++past;
    }
    for (int32_t left = output_count; left > 0; --left) output_rows.push_back(static_cast<int32_t>(rows.size()) - left);
}

BatchCounts Step::counts() const {
    return {static_cast<int32_t>(rows.size()), static_cast<int32_t>(spans.size()),
            static_cast<int32_t>(output_rows.size())};
}

bool Step::verifies() const {
    return std::any_of(spans.begin(), spans.end(), [](const BatchSpan& span) { return span.held_back > 0; });
}

Runner::Runner(const ModelFile& file, const EngineSettings& settings)
    : device_set_(settings),
      group_(device_set_.devices, settings.split.wrap),
      plan_(make_plan(file, settings, device_set_, group_.devices())) {
    shards_.reserve(group_.size());
    for (int32_t i = 0; i < group_.size(); ++i) shards_.emplace_back(file, settings, plan_, i, group_[i]);
    if (group_.size() > 1) connect(settings.split.transport);
    images_.resize(capacity().slots);
    page_pieces_ = page_pieces(shards_);
    state_pieces_ = state_pieces(shards_);
    for (Shard& shard : shards_) {
        page_bytes_ += shard.memory.page_bytes;
        state_bytes_ += shard.memory.state_bytes;
        if (shard.networks->vision) image_encoder_ = std::make_unique<ImageEncoder>(shard, capacity().image_tokens);
        shard.networks->load(shard.device);
    }
    group_.finish();
}

void Runner::connect(Transport transport) {
    group_.connect(transport);
    plan_.reasons.push_back(
        fmt::format("the {} transport: it carried a test pattern rightly", name_of(group_.transport())));
    if (!plan_.by_tensor || group_.transport() != Transport::peer) return;
    for (int32_t reader = 0; reader < group_.size(); ++reader) {
        for (int32_t owner = 0; owner < group_.size(); ++owner) {
            for (int32_t half = 0; half < 2 && owner != reader; ++half)
                shards_[reader].memory.forward.reduce.peers[half][owner] =
                    group_.view(reader, owner, shards_[owner].memory.forward.reduce.partials[half]);
        }
    }
}

uint64_t Runner::allocated_bytes() const {
    uint64_t bytes = 0;
    for (const Shard& shard : shards_) bytes += shard.allocated_bytes;
    return bytes;
}

void Runner::start_trace() {
    for (Shard& shard : shards_) shard.device.start_trace();
}

std::vector<KernelTrace> Runner::finish_trace() {
    std::vector<KernelTrace> all;
    for (Shard& shard : shards_) {
        for (const KernelTrace& own : shard.device.finish_trace()) {
            const auto known = std::ranges::find(all, std::string_view(own.name), &KernelTrace::name);
            if (known == all.end()) {
                all.push_back(own);
                continue;
            }
            known->launches += own.launches;
            known->seconds += own.seconds;
            known->bytes += own.bytes;
            known->flops += own.flops;
        }
    }
    return all;
}

BatchShape Runner::shape_of(const Step& step) {
    const BatchCounts counts = step.counts();
    const BatchShape shape = padded_shape(step.kind, counts, step.outputs, capacity());
    last_rows_ = counts.rows;
    if (counts.rows > shape.rows || counts.spans > shape.spans || counts.outputs > shape.outputs) {
        fail("a step of {} rows, {} spans and {} outputs is more than was planned", counts.rows, counts.spans,
             counts.outputs);
    }
    return shape;
}

void Runner::write_tables(Shard& shard, const Step& step) {
    const BatchCounts counts = step.counts();
    const BatchTables& tables = shard.memory.tables;
    tables_.resize(tables.rows.offset - tables.counts.offset + step.rows.size() * sizeof(BatchRow));
    const auto put = [&](Address place, std::span<const std::byte> bytes) {
        std::copy(bytes.begin(), bytes.end(), &tables_[place.offset - tables.counts.offset]);
    };
    put(tables.counts, std::as_bytes(std::span(&counts, 1)));
    put(tables.spans, bytes_of(step.spans));
    put(tables.output_rows, bytes_of(step.output_rows));
    std::vector<BatchRow> rows = step.rows;
    for (BatchRow& row : rows) row = among_images(row, images_[step.spans[row.span].slot]);
    put(tables.rows, bytes_of(rows));
    shard.device.write(tables.counts, tables_);
}

void Runner::replay(const Step& step) {
    for (Shard& shard : shards_) {
        if (shard.memory.state_bytes == 0) continue;
        shard.device.write(shard.memory.tables.spans, bytes_of(step.spans));
        run(shard, Job::replay, last_shape_, 0,
            [&] { return replay_pass(shard.model(), shard.networks->drafter.get(), shard.memory.forward); });
    }
}

void Runner::prepare_drafts(int32_t slot) {
    const Drafter& drafter = *networks().drafter;
    if (!drafter.drafts_on_copy) return;
    const StepMemory& memory = main().memory;
    device().copy(memory.forward.draft_states + slot * drafter.state_bytes,
                  memory.forward.drafter.states + slot * memory.state_bytes, drafter.state_bytes);
}

void Runner::draft(const Step& step, int32_t depth, std::span<const SampleRequest> requests) {
    const StepMemory& memory = main().memory;
    const BatchShape shape = shape_of(step);
    device().write(memory.sample.requests, std::as_bytes(requests));
    write_tables(main(), step);
    run(main(), Job::draft, shape, depth, [&] {
        Pass pass = networks().drafter->draft_pass(memory.forward, depth == 0);
        op::Sample sample = memory.sample;
        sample.tokens = memory.forward.drafts + sizeof(int32_t) * max_generated_rows * depth;
        pass.emplace_back(sample);
        return pass;
    });
}

Fence Runner::fetch_drafts(std::span<int32_t> drafts) {
    device().read(main().memory.forward.drafts, std::as_writable_bytes(drafts));
    return device().fence();
}

void Runner::finish() {
    device().wait(device().fence());
    under_way_.clear();
}

std::vector<int32_t> Runner::draw(const Draws& draws) {
    const op::Sample& sample = main().memory.sample;
    device().write(sample.requests, bytes_of(draws.requests));
    if (!draws.adjustments.empty()) device().write(sample.adjustments, bytes_of(draws.adjustments));
    if (!draws.masks.empty()) device().write(sample.masks, bytes_of(draws.masks));

    run(main(), Job::sample, last_shape_, 0, [&] { return Pass{sample}; });
    std::vector<int32_t> tokens(draws.requests.size());
    device().read(sample.tokens, std::as_writable_bytes(std::span(tokens)));
    finish();
    return tokens;
}

std::vector<float> Runner::read_rows(Address rows, uint64_t width, int32_t first, int32_t count) {
    std::vector<float> values(width * count);
    device().read(rows + first * width * sizeof(float), std::as_writable_bytes(std::span(values)));
    finish();
    return values;
}

std::vector<float> Runner::logits(int32_t first_output, int32_t count) {
    return read_rows(main().memory.forward.logits, model().vocabulary(), first_output, count);
}

std::vector<float> Runner::hidden(int32_t first_output, int32_t count) {
    return read_rows(main().memory.forward.hidden, model().width(), first_output, count);
}

}  // namespace quern
