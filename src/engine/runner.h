#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "device/sampling.h"
#include "engine/plan.h"

namespace quern {

class ModelFile;

/// A ragged batch of rows from several sequences.
struct Step {
    RowKind kind = RowKind::generated;
    Outputs outputs = Outputs::logits;
    std::vector<BatchSpan> spans;
    std::vector<BatchRow> rows;
    std::vector<int32_t> output_rows;

    /// Appends text tokens of a sequence that holds `past`. The last `output_count` of them become outputs.
    void add_span(int32_t slot, int32_t past, std::span<const int32_t> tokens, int32_t output_count);
};

/// How to draw a token from each output of a step.
struct Draws {
    std::vector<SampleRequest> requests;
    std::vector<LogitAdjustment> adjustments;
    std::vector<uint32_t> masks;
};

/// A model loaded on a device, with the memory that its plan gives. It runs steps and moves pages and states, but
/// does not know whose they are. Used from one thread at a time.
class Runner {
public:
    Runner(const ModelFile& file, const EngineSettings& settings);

    Device& device() { return *device_; }
    const Model& model() const { return model_; }
    const Capacity& capacity() const { return capacity_; }
    uint64_t allocated_bytes() const { return allocated_bytes_; }

    /// Returns at once where the device allows, so the host can prepare the draws meanwhile.
    void submit(const Step& step);
    // Each of these waits for the last step.
    void finish();
    std::vector<int32_t> draw(const Draws& draws);
    std::vector<float> logits(int32_t first_output, int32_t count = 1);
    std::vector<float> hidden(int32_t first_output, int32_t count);

    /// Sets entries `first` onwards of a slot's page table.
    void map_pages(int32_t slot, int32_t first, std::span<const int32_t> pages);

    /// A page here is that page of every attention layer.
    uint64_t page_bytes() const;
    void copy_page(int32_t destination, int32_t source);
    void read_page(int32_t page, std::span<std::byte> bytes);
    void write_page(int32_t page, std::span<const std::byte> bytes);

    /// States are numbered with the slots' first, and then the snapshots'.
    uint64_t state_bytes() const { return state_bytes_; }
    void copy_state(int32_t destination, int32_t source);
    void read_state(int32_t state, std::span<std::byte> bytes);
    void write_state(int32_t state, std::span<const std::byte> bytes);

private:
    using SegmentKey = std::tuple<RowKind, int32_t, int32_t, int32_t, Outputs>;

    Segment record(const BatchShape& shape, std::span<const Operation> operations);
    std::vector<float> read_rows(Address rows, uint64_t width, int32_t first, int32_t count);
    Address state_address(int32_t state) const { return memory_.states[state]; }

    std::unique_ptr<Device> device_;
    Model model_;
    Capacity capacity_;
    StepMemory memory_;
    uint64_t allocated_bytes_ = 0;
    uint64_t state_bytes_ = 0;
    BatchShape last_shape_;
    std::map<SegmentKey, Segment> passes_;
    std::map<SegmentKey, Segment> samplers_;
    std::vector<std::byte> tables_;
};

}  // namespace quern
