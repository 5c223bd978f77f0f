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
#include "engine/offload.h"
#include "engine/plan.h"

namespace quern {

class ModelFile;

/// A ragged batch of rows from several sequences.
struct Step {
    RowKind kind = RowKind::generated;
    Outputs outputs = Outputs::logits;
    bool feeds_drafter = true;
    std::vector<BatchSpan> spans;
    std::vector<BatchRow> rows;
    std::vector<int32_t> output_rows;

    /// Whether any span holds back its rows.
    bool verifies() const;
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
    const Model& model() const { return networks_->model; }
    const Networks& networks() const { return *networks_; }
    const DraftingChoice& drafting() const { return plan_.drafting; }
    const Capacity& capacity() const { return plan_.capacity; }
    const Plan& plan() const { return plan_; }
    uint64_t allocated_bytes() const { return allocated_bytes_; }

    /// Returns at once where the device allows, so the host can prepare the draws meanwhile.
    void submit(const Step& step);
    /// After a verification: the same step, whose spans now hold back only the rows that were not accepted.
    void replay(const Step& step);

    /// Runs the drafter, and draws its outputs into the drafts from number `depth * max_generated_rows` on.
    void draft(const Step& step, int32_t depth, std::span<const SampleRequest> requests);
    /// Before the first draft of a round.
    void prepare_drafts(int32_t slot);
    /// `drafts` is filled by the wait for the fence, or by anything below.
    Fence fetch_drafts(std::span<int32_t> drafts);
    /// How many segments have been recorded. A step that records one takes longer than it ever will again.
    size_t recordings() const { return segments_.size(); }

    // Each of these waits for the last step.
    void finish();
    std::vector<int32_t> draw(const Draws& draws);
    std::vector<float> logits(int32_t first_output, int32_t count = 1);
    std::vector<float> hidden(int32_t first_output, int32_t count);

    /// Sets entries `first` onwards of a slot's page table.
    void map_pages(int32_t slot, int32_t first, std::span<const int32_t> pages);

    /// For a sparse history: the pages that the drafter attends to, and the marks in a slot's state that say which.
    void map_draft_pages(int32_t slot, std::span<const int32_t> pages);
    void write_history_marks(int32_t slot, std::span<const uint8_t> marks);
    std::vector<uint8_t> read_history_marks(int32_t slot);

    /// A page here is that page of every attention layer.
    uint64_t page_bytes() const { return memory_.page_bytes; }
    void copy_page(int32_t destination, int32_t source);
    void read_page(int32_t page, std::span<std::byte> bytes);
    void write_page(int32_t page, std::span<const std::byte> bytes);

    /// States are numbered with the slots' first, and then the snapshots'.
    uint64_t state_bytes() const { return memory_.state_bytes; }
    void copy_state(int32_t destination, int32_t source);
    void read_state(int32_t state, std::span<std::byte> bytes);
    void write_state(int32_t state, std::span<const std::byte> bytes);

private:
    enum class Job : uint8_t { forward, sample, replay, draft };
    using SegmentKey = std::tuple<Job, RowKind, int32_t, int32_t, int32_t, PassKind, int32_t>;

    BatchShape write_tables(const Step& step);
    /// Runs the segment, after recording `make` if it is new.
    void run(Job job, const BatchShape& shape, const PassKind& kind, int32_t depth, const std::function<Pass()>& make);
    Address history_marks(int32_t slot) const { return state_address(slot) + (state_bytes() - history_mark_bytes); }
    std::vector<float> read_rows(Address rows, uint64_t width, int32_t first, int32_t count);
    Address state_address(int32_t state) const { return memory_.states[state]; }

    std::unique_ptr<Device> device_;
    Plan plan_;
    std::unique_ptr<Offload> offload_;
    std::unique_ptr<Networks> networks_;
    /// The model's, and then the drafter's.
    std::vector<KvCache> caches_;
    StepMemory memory_;
    uint64_t allocated_bytes_ = 0;
    BatchShape last_shape_;
    int32_t last_rows_ = 0;
    std::map<SegmentKey, Offload::Program> segments_;
    std::vector<std::byte> tables_;
};

}  // namespace quern
