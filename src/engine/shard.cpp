#include "engine/shard.h"

#include <algorithm>

namespace quern {
namespace {

std::optional<CpuAssist> assist_for(const Networks& networks, const DeviceInfo& gpu, const FitSettings& fit,
                                    const Plan& plan) {
    const auto costs = fit.expert_costs.find(gpu.name);
    const bool cpu_can_read = !plan.placement.caches_experts() || gpu.uses_host_tiles;
    if (!networks.divides_experts || costs == fit.expert_costs.end() || !cpu_can_read) return std::nullopt;
    // While the CPU works, it feeds no other card, which would stall a long prompt's pipeline. So a layer split
    // divides no batch of the full size.
    const bool is_pipelined = networks.model.partition.count() > 1;
    return CpuAssist{.costs = costs->second,
                     .cached_share = plan.placement.cached_share,
                     .most_rows = std::min(most_assisted_rows, plan.capacity.prompt_rows - (is_pipelined ? 1 : 0)),
                     .always = fit.cpu_assists.value_or(false)};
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
    const std::optional<CpuAssist> assist = assist_for(*networks, device.info(), settings.fit, plan);
    if (networks->offloads || assist) offload_ = std::make_unique<Offload>(device, settings.device_options, assist);
    for (Arena* arena : {&weights, &steps})
        *arena = arena->allocated([&](uint64_t bytes) { return device.allocate(bytes); });
    host_weights = host_weights.allocated([&](uint64_t bytes) {
        if (networks->maps_weights) return offload_->allocate_mapped(bytes);
        return offload_ ? offload_->allocate(bytes) : device.allocate_shared(bytes).buffer;
    });
    place();
    if (offload_)
        offload_->prepare(*networks, plan.capacity, forward_pass(model(), nullptr, memory.forward, {}),
                          memory.exchange);
    map_rings(plan.capacity);
}

/// A window group's page tables never change: each slot goes round its ring.
void Shard::map_rings(const Capacity& capacity) {
    for (const auto& [group, pool] : memory.pools) {
        if (group.kind != CacheGroup::Kind::window) continue;
        const int32_t ring = capacity.ring_pages(group.window);
        std::vector<int32_t> tables;
        for (int32_t slot = 0; slot < capacity.slots; ++slot) {
            for (int32_t page = 0; page < capacity.pages(); ++page) tables.push_back(slot * ring + page % ring);
        }
        device.write(pool.page_tables, std::as_bytes(std::span(tables)));
    }
}

Shard::Program Shard::record(const Pass& pass, const BatchShape& shape, bool allows_lossy_products) {
    const auto follows_exchange = [](const Operation& operation) {
        bool found = false;
        operation.visit([&]<class Kind>([[maybe_unused]] const Kind& op) {
            if constexpr (std::is_same_v<Kind, op::Reduce>) found = !op.push.board;
        });
        return found;
    };
    Program program;
    for (auto first = pass.begin(); first != pass.end();) {
        const auto end = std::find_if(first + 1, pass.end(), follows_exchange);
        const SegmentSpec spec{
            shape, memory.tables, memory.workspace, &*first, static_cast<uint32_t>(end - first), allows_lossy_products};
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

ExpertCacheCounts expert_cache_counts(std::span<const Shard> shards) {
    ExpertCacheCounts counts;
    for (const Shard& shard : shards) shard.networks->expert_caches.add_counts(shard.device, counts);
    return counts;
}

}  // namespace quern
