#pragma once

#include <memory>
#include <vector>

#include "engine/offload.h"
#include "engine/planning/plan.h"

namespace quern {

/// One device's share of a model, loaded, with the memory that the plan gives it.
class Shard {
public:
    /// A pass, cut before each Reduce.
    using Program = std::vector<Offload::Program>;

    Shard(const ModelFile& file, const EngineSettings& settings, const Plan& plan, int32_t index, Device& device);

    const Model& model() const { return networks->model; }
    Program record(const Pass& pass, const BatchShape& shape, Address page_tables);
    void run(const Program& program, size_t stage, int32_t rows);

    Device& device;
    std::unique_ptr<Networks> networks;
    StepMemory memory;
    /// The model's, and then the drafter's; none is empty.
    std::vector<KvCache> caches;
    uint64_t allocated_bytes = 0;

private:
    std::unique_ptr<Offload> offload_;
};

/// A stretch of a stored page or state, and where it lies. What is stored does not depend on the split.
struct Piece {
    int32_t shard = 0;
    /// Which of the shard's caches, for a page.
    int32_t cache = 0;
    uint64_t offset = 0;
    uint64_t bytes = 0;
};

std::vector<Piece> page_pieces(const std::vector<Shard>& shards);
std::vector<Piece> state_pieces(const std::vector<Shard>& shards);

}  // namespace quern
