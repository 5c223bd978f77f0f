#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "device/sampling.h"
#include "engine/image_encoder.h"
#include "engine/planning/device_set.h"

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

    BatchCounts counts() const;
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

/// A model loaded on its devices, with the memory that its plan gives. It runs steps and moves pages and states, but
/// does not know whose they are. Used from one thread at a time.
class Runner {
public:
    Runner(const ModelFile& file, const EngineSettings& settings);

    /// These three are the main device's.
    Device& device() { return main().device; }
    const Model& model() const { return shards_.back().model(); }
    const Networks& networks() const { return *shards_.back().networks; }
    const Group& group() const { return group_; }
    const DraftingChoice& drafting() const { return plan_.drafting; }
    const Capacity& capacity() const { return plan_.capacity; }
    const Plan& plan() const { return plan_; }
    uint64_t allocated_bytes() const;
    /// As Device's, summed over the devices.
    void start_trace();
    std::vector<KernelTrace> finish_trace();

    /// The images in a slot's sequence. Steps count its tokens as if they were text.
    void set_images(int32_t slot, std::vector<PromptImage> images) { images_[slot] = std::move(images); }
    /// Null without a vision encoder.
    ImageEncoder* image_encoder() { return image_encoder_.get(); }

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

    /// Waits until so few steps are under way that another keeps every device busy.
    void keep_pace();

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
    uint64_t page_bytes() const { return page_bytes_; }
    void copy_page(int32_t destination, int32_t source);
    void read_page(int32_t page, std::span<std::byte> bytes);
    void write_page(int32_t page, std::span<const std::byte> bytes);

    /// States are numbered with the slots' first, and then the snapshots'.
    uint64_t state_bytes() const { return state_bytes_; }
    void copy_state(int32_t destination, int32_t source);
    void read_state(int32_t state, std::span<std::byte> bytes);
    void write_state(int32_t state, std::span<const std::byte> bytes);

private:
    enum class Job : uint8_t { embed, forward, sample, replay, draft };
    using SegmentKey = std::tuple<int32_t, Job, RowKind, int32_t, int32_t, int32_t, PassKind, int32_t>;

    Shard& main() { return shards_.back(); }
    void connect(Transport transport);
    BatchShape shape_of(const Step& step);
    void write_tables(Shard& shard, const Step& step);
    /// It records `make` if the segment is new.
    const Shard::Program& program(Shard& shard, Job job, const BatchShape& shape, const PassKind& kind, int32_t depth,
                                  const std::function<Pass()>& make);
    const Shard::Program& forward_program(Shard& shard, const PassKind& kind);
    void run(Shard& shard, Job job, const BatchShape& shape, int32_t depth, const std::function<Pass()>& make);
    /// Encodes the images that the step meets.
    void gather_cells(const Step& step);
    void embed(Shard& shard);
    void pass_along(const Step& step, const PassKind& kind);
    void pass_together(const Step& step, const PassKind& kind);
    void gather_logits(int32_t outputs);
    Address history_marks(int32_t slot);
    std::vector<float> read_rows(Address rows, uint64_t width, int32_t first, int32_t count);
    Address page_address(const Piece& piece, int32_t page) const;

    DeviceSet device_set_;
    Group group_;
    Plan plan_;
    std::vector<Shard> shards_;
    std::vector<Piece> page_pieces_;
    std::vector<Piece> state_pieces_;
    uint64_t page_bytes_ = 0;
    uint64_t state_bytes_ = 0;
    BatchShape last_shape_;
    int32_t last_rows_ = 0;
    std::map<SegmentKey, Shard::Program> segments_;
    std::deque<Fence> under_way_;
    std::unique_ptr<ImageEncoder> image_encoder_;
    std::vector<std::vector<PromptImage>> images_;
    /// Rows of the step that enter the first layer as embeddings of an image's cells.
    struct Cells {
        int32_t first_row = 0;
        std::shared_ptr<const std::vector<float>> owner;
        std::span<const float> values;
    };
    std::vector<Cells> cells_;
    std::vector<std::byte> tables_;
};

}  // namespace quern
