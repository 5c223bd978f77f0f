#include "engine/runner.h"

#include <cstring>

#include "base/fail.h"
#include "device/loader.h"
#include "models/weights.h"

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

Runner::Runner(const ModelFile& file, const EngineSettings& settings)
    : device_(open_device(settings.device, settings.device_options)) {
    Arena weight_sizes(device_->info().largest_buffer_bytes);
    Weights unplaced(file, *device_, weight_sizes);
    model_ = bind_model(unplaced);
    capacity_ = plan_capacity(model_, *device_, settings, weight_sizes.used());
    Arena step_sizes(device_->info().largest_buffer_bytes);
    lay_out(model_, *device_, settings, capacity_, step_sizes);
    allocated_bytes_ = weight_sizes.used() + step_sizes.used();

    Arena weight_arena = weight_sizes.allocated(*device_);
    Arena step_arena = step_sizes.allocated(*device_);
    Weights weights(file, *device_, weight_arena);
    model_ = bind_model(weights);
    memory_ = lay_out(model_, *device_, settings, capacity_, step_arena);
    state_bytes_ = quern::state_bytes(model_);
    weights.load();
    finish();
}

Segment Runner::record(const BatchShape& shape, std::span<const Operation> operations) {
    return device_->record(
        {shape, memory_.tables, memory_.workspace, operations.data(), static_cast<uint32_t>(operations.size())});
}

void Runner::submit(const Step& step) {
    const BatchCounts counts{static_cast<int32_t>(step.rows.size()), static_cast<int32_t>(step.spans.size()),
                             static_cast<int32_t>(step.output_rows.size())};
    const Outputs outputs = counts.outputs == 0 ? Outputs::none : step.outputs;
    const BatchShape shape = padded_shape(step.kind, counts, outputs, capacity_);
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

    const SegmentKey key{shape.kind, shape.rows, shape.spans, shape.outputs, outputs};
    auto found = passes_.find(key);
    if (found == passes_.end()) {
        found = passes_.emplace(key, record(shape, forward_pass(model_, memory_.forward, outputs))).first;
    }
    device_->run(found->second);
    last_shape_ = shape;
}

void Runner::finish() {
    device_->wait(device_->fence());
}

std::vector<int32_t> Runner::draw(const Draws& draws) {
    const op::Sample& sample = memory_.sample;
    device_->write(sample.requests, bytes_of(draws.requests));
    if (!draws.adjustments.empty()) device_->write(sample.adjustments, bytes_of(draws.adjustments));
    if (!draws.masks.empty()) device_->write(sample.masks, bytes_of(draws.masks));

    const BatchShape& shape = last_shape_;
    const SegmentKey key{shape.kind, shape.rows, shape.spans, shape.outputs, Outputs::logits};
    auto found = samplers_.find(key);
    if (found == samplers_.end()) {
        const Operation operation = sample;
        found = samplers_.emplace(key, record(shape, {&operation, 1})).first;
    }
    device_->run(found->second);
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
    return read_rows(memory_.forward.logits, model_.vocabulary(), first_output, count);
}

std::vector<float> Runner::hidden(int32_t first_output, int32_t count) {
    return read_rows(memory_.forward.hidden, model_.width(), first_output, count);
}

void Runner::map_pages(int32_t slot, int32_t first, std::span<const int32_t> pages) {
    const uint64_t entry = uint64_t{1} * slot * memory_.tables.pages_per_slot + first;
    device_->write(memory_.tables.page_tables + entry * sizeof(int32_t), std::as_bytes(pages));
}

uint64_t Runner::page_bytes() const {
    uint64_t bytes = 0;
    for (const KvCache& cache : memory_.forward.caches) bytes += cache.page_bytes();
    return bytes;
}

void Runner::copy_page(int32_t destination, int32_t source) {
    for (const KvCache& cache : memory_.forward.caches) {
        const uint64_t size = cache.page_bytes();
        device_->copy(cache.pages + destination * size, cache.pages + source * size, size);
    }
}

void Runner::read_page(int32_t page, std::span<std::byte> bytes) {
    for (const KvCache& cache : memory_.forward.caches) {
        device_->read(cache.pages + page * cache.page_bytes(), bytes.first(cache.page_bytes()));
        bytes = bytes.subspan(cache.page_bytes());
    }
    finish();
}

void Runner::write_page(int32_t page, std::span<const std::byte> bytes) {
    for (const KvCache& cache : memory_.forward.caches) {
        device_->write(cache.pages + page * cache.page_bytes(), bytes.first(cache.page_bytes()));
        bytes = bytes.subspan(cache.page_bytes());
    }
}

void Runner::copy_state(int32_t destination, int32_t source) {
    device_->copy(state_address(destination), state_address(source), state_bytes_);
}

void Runner::read_state(int32_t state, std::span<std::byte> bytes) {
    device_->read(state_address(state), bytes);
    finish();
}

void Runner::write_state(int32_t state, std::span<const std::byte> bytes) {
    device_->write(state_address(state), bytes);
}

}  // namespace quern
