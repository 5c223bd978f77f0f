#include "engine/runner.h"

#include <algorithm>

#include "base/fail.h"
#include "device/loader.h"

namespace quern {
namespace {

template <class T>
std::span<const std::byte> bytes_of(const std::vector<T>& values) {
    return std::as_bytes(std::span(values));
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

bool Step::verifies() const {
    return std::any_of(spans.begin(), spans.end(), [](const BatchSpan& span) { return span.held_back > 0; });
}

Runner::Runner(const ModelFile& file, const EngineSettings& settings)
    : device_(open_device(settings.device, settings.device_options)), plan_(make_plan(file, settings, *device_)) {
    const Arena empty(device_->info().largest_buffer_bytes);
    Arena weights = empty;
    Arena host_weights = empty;
    Arena steps = empty;
    const auto place = [&] {
        networks_ = std::make_unique<Networks>(file, plan_.drafting, settings.speculation, plan_.placement, *device_,
                                               weights, host_weights);
        memory_ = lay_out(*networks_, *device_, capacity(), steps, memory_.workspace_bytes);
    };
    place();
    allocated_bytes_ = weights.used() + steps.used();
    if (networks_->offloads) offload_ = std::make_unique<Offload>(*device_, settings.device_options);
    for (Arena* arena : {&weights, &steps})
        *arena = arena->allocated([&](uint64_t bytes) { return device_->allocate(bytes); });
    host_weights = host_weights.allocated([&](uint64_t bytes) { return offload_->allocate(bytes); });
    place();
    if (offload_) offload_->prepare(model(), forward_pass(model(), nullptr, memory_.forward, {}), memory_.exchange);
    caches_ = memory_.forward.own.caches;
    caches_.insert(caches_.end(), memory_.forward.drafter.caches.begin(), memory_.forward.drafter.caches.end());
    networks_->load(*device_);
    finish();
}

void Runner::run(Job job, const BatchShape& shape, const PassKind& kind, int32_t depth,
                 const std::function<Pass()>& make) {
    const SegmentKey key{job, shape.kind, shape.rows, shape.spans, shape.outputs, kind, depth};
    auto found = segments_.find(key);
    if (found == segments_.end()) {
        const Pass pass = make();
        SegmentSpec spec{shape, memory_.tables, memory_.workspace, pass.data(), static_cast<uint32_t>(pass.size())};
        if (job == Job::draft) spec.tables.page_tables = memory_.draft_page_tables;
        found =
            segments_.emplace(key, offload_ ? offload_->record(spec) : Offload::Program{{device_->record(spec)}}).first;
    }
    if (offload_) return offload_->run(found->second, last_rows_);
    device_->run(found->second[0].on_gpu);
}

BatchShape Runner::write_tables(const Step& step) {
    const BatchCounts counts{static_cast<int32_t>(step.rows.size()), static_cast<int32_t>(step.spans.size()),
                             static_cast<int32_t>(step.output_rows.size())};
    const BatchShape shape = padded_shape(step.kind, counts, step.outputs, capacity());
    last_rows_ = counts.rows;
    if (counts.rows > shape.rows || counts.spans > shape.spans || counts.outputs > shape.outputs) {
        fail("a step of {} rows, {} spans and {} outputs is more than was planned", counts.rows, counts.spans,
             counts.outputs);
    }

    const BatchTables& tables = memory_.tables;
    tables_.resize(tables.rows.offset - tables.counts.offset + step.rows.size() * sizeof(BatchRow));
    const auto put = [&](Address place, std::span<const std::byte> bytes) {
        std::copy(bytes.begin(), bytes.end(), &tables_[place.offset - tables.counts.offset]);
    };
    put(tables.counts, std::as_bytes(std::span(&counts, 1)));
    put(tables.spans, bytes_of(step.spans));
    put(tables.output_rows, bytes_of(step.output_rows));
    put(tables.rows, bytes_of(step.rows));
    device_->write(tables.counts, tables_);
    return shape;
}

void Runner::submit(const Step& step) {
    last_shape_ = write_tables(step);
    const PassKind kind{step.output_rows.empty() ? Outputs::none : step.outputs, step.verifies(), step.feeds_drafter};
    run(Job::forward, last_shape_, kind, 0,
        [&] { return forward_pass(model(), networks_->drafter.get(), memory_.forward, kind); });
}

void Runner::replay(const Step& step) {
    if (state_bytes() == 0) return;
    device_->write(memory_.tables.spans, bytes_of(step.spans));
    run(Job::replay, last_shape_, {}, 0,
        [&] { return replay_pass(model(), networks_->drafter.get(), memory_.forward); });
}

void Runner::prepare_drafts(int32_t slot) {
    const Drafter& drafter = *networks_->drafter;
    if (!drafter.drafts_on_copy) return;
    device_->copy(memory_.forward.draft_states + slot * drafter.state_bytes,
                  memory_.forward.drafter.states + slot * state_bytes(), drafter.state_bytes);
}

void Runner::draft(const Step& step, int32_t depth, std::span<const SampleRequest> requests) {
    device_->write(memory_.sample.requests, std::as_bytes(requests));
    run(Job::draft, write_tables(step), {}, depth, [&] {
        Pass pass = networks_->drafter->draft_pass(memory_.forward, depth == 0);
        op::Sample sample = memory_.sample;
        sample.tokens = memory_.forward.drafts + sizeof(int32_t) * max_generated_rows * depth;
        pass.emplace_back(sample);
        return pass;
    });
}

Fence Runner::fetch_drafts(std::span<int32_t> drafts) {
    device_->read(memory_.forward.drafts, std::as_writable_bytes(drafts));
    return device_->fence();
}

void Runner::finish() {
    device_->wait(device_->fence());
}

std::vector<int32_t> Runner::draw(const Draws& draws) {
    const op::Sample& sample = memory_.sample;
    device_->write(sample.requests, bytes_of(draws.requests));
    if (!draws.adjustments.empty()) device_->write(sample.adjustments, bytes_of(draws.adjustments));
    if (!draws.masks.empty()) device_->write(sample.masks, bytes_of(draws.masks));

    run(Job::sample, last_shape_, {}, 0, [&] { return Pass{sample}; });
    std::vector<int32_t> tokens(draws.requests.size());
    device_->read(sample.tokens, std::as_writable_bytes(std::span(tokens)));
    finish();
    return tokens;
}

std::vector<float> Runner::read_rows(Address rows, uint64_t width, int32_t first, int32_t count) {
    std::vector<float> values(width * count);
    device_->read(rows + first * width * sizeof(float), std::as_writable_bytes(std::span(values)));
    finish();
    return values;
}

std::vector<float> Runner::logits(int32_t first_output, int32_t count) {
    return read_rows(memory_.forward.logits, model().vocabulary(), first_output, count);
}

std::vector<float> Runner::hidden(int32_t first_output, int32_t count) {
    return read_rows(memory_.forward.hidden, model().width(), first_output, count);
}

void Runner::map_pages(int32_t slot, int32_t first, std::span<const int32_t> pages) {
    const uint64_t entry = uint64_t{1} * slot * memory_.tables.pages_per_slot + first;
    device_->write(memory_.tables.page_tables + entry * sizeof(int32_t), std::as_bytes(pages));
}

void Runner::map_draft_pages(int32_t slot, std::span<const int32_t> pages) {
    device_->write(memory_.draft_page_tables + sizeof(int32_t) * slot * memory_.tables.pages_per_slot,
                   std::as_bytes(pages));
}

void Runner::write_history_marks(int32_t slot, std::span<const uint8_t> marks) {
    device_->write(history_marks(slot), std::as_bytes(marks));
}

std::vector<uint8_t> Runner::read_history_marks(int32_t slot) {
    std::vector<uint8_t> marks(history_mark_bytes);
    device_->read(history_marks(slot), std::as_writable_bytes(std::span(marks)));
    finish();
    return marks;
}

void Runner::copy_page(int32_t destination, int32_t source) {
    for (const KvCache& cache : caches_) {
        const uint64_t size = cache.page_bytes();
        device_->copy(cache.pages + destination * size, cache.pages + source * size, size);
    }
}

void Runner::read_page(int32_t page, std::span<std::byte> bytes) {
    for (const KvCache& cache : caches_) {
        device_->read(cache.pages + page * cache.page_bytes(), bytes.first(cache.page_bytes()));
        bytes = bytes.subspan(cache.page_bytes());
    }
    finish();
}

void Runner::write_page(int32_t page, std::span<const std::byte> bytes) {
    for (const KvCache& cache : caches_) {
        device_->write(cache.pages + page * cache.page_bytes(), bytes.first(cache.page_bytes()));
        bytes = bytes.subspan(cache.page_bytes());
    }
}

void Runner::copy_state(int32_t destination, int32_t source) {
    device_->copy(state_address(destination), state_address(source), state_bytes());
}

void Runner::read_state(int32_t state, std::span<std::byte> bytes) {
    device_->read(state_address(state), bytes);
    finish();
}

void Runner::write_state(int32_t state, std::span<const std::byte> bytes) {
    device_->write(state_address(state), bytes);
}

}  // namespace quern
