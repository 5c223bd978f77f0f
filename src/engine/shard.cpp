#include "engine/shard.h"

#include <algorithm>
#include <map>
#include <utility>

namespace quern {
namespace {

/// Ordered by layer and head. The drafter's come last.
using SortedPieces = std::map<std::pair<int64_t, int64_t>, Piece>;

std::vector<Piece> joined(const SortedPieces& sorted) {
    std::vector<Piece> pieces;
    for (const auto& [place, piece] : sorted) {
        Piece* last = pieces.empty() ? nullptr : &pieces.back();
        if (last != nullptr && last->shard == piece.shard && last->cache == piece.cache &&
            last->offset + last->bytes == piece.offset) {
            last->bytes += piece.bytes;
        } else if (piece.bytes > 0) {
            pieces.push_back(piece);
        }
    }
    return pieces;
}

}  // namespace

Shard::Shard(const ModelFile& file, const EngineSettings& settings, const Plan& plan, int32_t index,
             Device& assigned_device)
    : device(assigned_device) {
    const Arena empty(device.info().largest_buffer_bytes);
    Arena weights = empty;
    Arena host_weights = empty;
    Arena steps = empty;
    const auto place = [&] {
        networks = std::make_unique<Networks>(file, plan, settings.speculation, index, device, weights, host_weights);
        memory = lay_out(*networks, device, plan.capacity, steps, memory.workspace_bytes);
    };
    place();
    allocated_bytes = weights.used() + steps.used();
    if (networks->offloads) offload_ = std::make_unique<Offload>(device, settings.device_options);
    for (Arena* arena : {&weights, &steps})
        *arena = arena->allocated([&](uint64_t bytes) { return device.allocate(bytes); });
    host_weights = host_weights.allocated([&](uint64_t bytes) { return offload_->allocate(bytes); });
    place();
    if (offload_) offload_->prepare(model(), forward_pass(model(), nullptr, memory.forward, {}), memory.exchange);
    for (const StackMemory* stack : {&memory.forward.target, &memory.forward.drafter})
        std::ranges::copy_if(stack->caches, std::back_inserter(caches),
                             [](const KvCache& cache) { return cache.heads > 0; });
}

Shard::Program Shard::record(const Pass& pass, const BatchShape& shape, Address page_tables) {
    const auto reduces = [](const Operation& operation) {
        bool found = false;
        operation.visit([&]<class Kind>(const Kind&) { found = std::is_same_v<Kind, op::Reduce>; });
        return found;
    };
    Program program;
    for (auto first = pass.begin(); first != pass.end();) {
        const auto end = std::find_if(first + 1, pass.end(), reduces);
        SegmentSpec spec{shape, memory.tables, memory.workspace, &*first, static_cast<uint32_t>(end - first)};
        spec.tables.page_tables = page_tables;
        program.push_back(offload_ ? offload_->record(spec) : Offload::Program{{device.record(spec)}});
        first = end;
    }
    return program;
}

void Shard::run(const Program& program, size_t stage, int32_t rows) {
    if (stage >= program.size()) return;
    if (offload_) return offload_->run(program[stage], rows);
    device.run(program[stage][0].on_gpu);
}

std::vector<Piece> page_pieces(const std::vector<Shard>& shards) {
    SortedPieces sorted;
    for (const Shard& shard : shards) {
        const Model& model = shard.model();
        int32_t cache = 0;
        const auto add = [&](int64_t layer, int64_t head) {
            sorted[{layer, head}] = {model.partition.index, cache, 0, shard.caches[cache].page_bytes()};
            ++cache;
        };
        for (int32_t i = 0; i < std::ssize(model.layers); ++i) {
            const auto& kv = model.layers[i].needs.cache;
            if (kv && kv->shape.heads > 0) add(model.first_layer + i, kv->first_head);
        }
        while (cache < std::ssize(shard.caches)) add(INT32_MAX, cache);
    }
    return joined(sorted);
}

std::vector<Piece> state_pieces(const std::vector<Shard>& shards) {
    SortedPieces sorted;
    for (const Shard& shard : shards) {
        const Model& model = shard.model();
        uint64_t offset = 0;
        for (int32_t i = 0; i < std::ssize(model.layers); ++i) {
            const auto& state = model.layers[i].needs.state;
            if (!state) continue;
            for (const Range& heads : state->heads) {
                const uint64_t bytes = heads.count * state->head_bytes;
                sorted[{model.first_layer + i, heads.first}] = {model.partition.index, 0,
                                                                std::exchange(offset, offset + bytes), bytes};
            }
        }
        if (model.partition.is_main())
            sorted[{INT32_MAX, 0}] = {model.partition.index, 0, offset, shard.memory.state_bytes - offset};
    }
    return joined(sorted);
}

}  // namespace quern
