#include "engine/planning/step_memory.h"

#include <algorithm>
#include <bit>

#include "device/sampling.h"
#include "engine/offload.h"
#include "models/ngram_table.h"

namespace quern {
namespace {

constexpr int32_t most_hidden_rows = 512;

int32_t power_of_two_above(int32_t value) {
    return static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(value)));
}

uint64_t workspace_bytes(const Networks& networks, const Device& device, const StepMemory& memory,
                         const BatchShape& shape) {
    const Drafter* drafter = networks.drafter.get();
    Pass pass = forward_pass(networks.model, drafter, memory.forward, {});
    if (networks.takes_images_whole && shape.kind == RowKind::prompt) {
        const Pass of_image = forward_pass(networks.model, nullptr, memory.forward, {.is_whole_image = true});
        pass.insert(pass.end(), of_image.begin(), of_image.end());
    }
    const bool main = networks.model.partition.is_main();
    if (main && shape.outputs <= max_generated_rows) pass.emplace_back(memory.sample);
    if (main && drafter != nullptr && shape.kind == RowKind::generated) {
        for (const Drafter* one : {drafter->stepwise_drafter(), drafter->block_drafter()}) {
            const Pass drafting = one != nullptr ? one->sampling_pass(memory.forward, true, memory.sample) : Pass{};
            pass.insert(pass.end(), drafting.begin(), drafting.end());
        }
    }
    return device.workspace_bytes({shape, memory.tables, {}, pass.data(), static_cast<uint32_t>(pass.size())});
}

/// All but the scratch, which it shares with the steps.
void lay_out_vision(const VisionEncoder& encoder, int32_t patches, Arena& arena, StepMemory& memory) {
    const ForwardMemory& forward = memory.forward;
    const int32_t pages = ceil_div(patches, page_tokens);
    memory.vision = {
        {arena.take(sizeof(BatchCounts)), arena.take(sizeof(BatchSpan)), arena.take(sizeof(BatchRow) * patches),
         memory.tables.output_rows, arena.take(sizeof(int32_t) * pages), pages},
        forward.target.residual,
        forward.normed,
        forward.projected,
        forward.mixed,
        arena.take(encoder.passing_bytes(patches))};
}

uint64_t vision_workspace_bytes(const VisionEncoder& encoder, const Device& device, const VisionMemory& memory,
                                int32_t patches) {
    const auto needs = [&](const Pass& pass, int32_t rows) {
        return device.workspace_bytes({vision_shape(rows),
                                       memory.tables,
                                       {},
                                       pass.data(),
                                       static_cast<uint32_t>(pass.size()),
                                       /*allows_lossy_products=*/false});
    };
    return std::max(needs(encoder.patch_pass(memory), patches),
                    needs(encoder.cell_pass(memory), patches / encoder.patch.cell_patches()));
}

uint64_t state_bytes(const Networks& networks) {
    return networks.model.state_bytes() + (networks.drafter ? networks.drafter->state_bytes : 0) +
           (networks.sparse_history ? history_mark_bytes : 0);
}

/// Gives a layer of `stack` its pages in the group's pool, and starts that pool if this is its first layer.
void lay_out_cache(const LayerNeeds::Cache& needed, const CacheGroup& group, const Capacity& capacity, Arena& arena,
                   StepMemory& memory, StackMemory& stack) {
    PagePool& pool = memory.pools[group];
    if (pool.pages == 0) {
        pool.pages = group.kind != CacheGroup::Kind::window ? capacity.pages()
                                                            : capacity.slots * capacity.ring_pages(group.window) +
                                                                  capacity.snapshots * snapshot_pages(group.window);
        pool.page_tables = group.kind == CacheGroup::Kind::full
                               ? memory.tables.page_tables
                               : arena.take(sizeof(int32_t) * capacity.slots * capacity.pages());
    }
    KvCache& cache = stack.caches.emplace_back(needed.shape);
    cache.key_type = capacity.key_type;
    cache.value_type = capacity.value_type;
    cache.pages = arena.take(cache.page_bytes() * pool.pages);
    cache.page_tables = pool.page_tables;
    pool.page_bytes += cache.page_bytes();
    stack.index_pages.push_back(needed.has_index ? arena.take(op::SelectBlocks::page_bytes * pool.pages) : Address{});
    if (!needed.has_index) return;
    pool.page_bytes += op::SelectBlocks::page_bytes;
    if (!memory.forward.block_scores)
        memory.forward.block_scores =
            arena.take(sizeof(float) * op::SelectBlocks::scored_rows * capacity.pages() * op::page_blocks);
}

void lay_out_streams(const Model& model, uint64_t rows, Arena& arena, StackMemory& stack) {
    if (model.streams == 0) return;
    stack.streams = arena.take(sizeof(float) * rows * model.streams * model.width());
    stack.stream_scalars = arena.take(sizeof(op::StreamScalars) * rows);
}

}  // namespace

bool needs_snapshots(const Networks& networks) {
    const auto resumes_anywhere = [](const CacheGroup& group) { return group.kind == CacheGroup::Kind::full; };
    return state_bytes(networks) > 0 || !std::ranges::all_of(networks.model.cache_groups(), resumes_anywhere);
}

uint64_t kv_copy_bytes(const Model& model, const Capacity& capacity) {
    if (is_float_type(capacity.key_type) && is_float_type(capacity.value_type)) return 0;
    uint64_t page_bytes = 0;
    bool used = false;
    for (const LayerNeeds::Cache& cache : model.caches()) {
        if (!cache.is_read_whole() || cache.shape.heads == 0) continue;
        page_bytes = std::max(page_bytes, op::KvCopy::shape_for(cache.shape).page_bytes());
        used |= capacity.prompt_rows * (cache.query_heads / cache.shape.heads) >= op::KvCopy{}.least_queries;
    }
    return used ? page_bytes * capacity.pages() : 0;
}

uint64_t StepMemory::kv_bytes(const Capacity& capacity) const {
    uint64_t bytes = 0;
    for (const auto& [group, pool] : pools) {
        const bool rings = group.kind == CacheGroup::Kind::window;
        bytes += pool.page_bytes * (rings ? capacity.slots * capacity.ring_pages(group.window) : pool.pages);
    }
    return bytes;
}

uint64_t StepMemory::snapshot_bytes() const {
    uint64_t bytes = state_bytes;
    for (const auto& [group, pool] : pools) {
        if (group.kind == CacheGroup::Kind::window) bytes += pool.page_bytes * snapshot_pages(group.window);
    }
    return bytes;
}

ForwardMemory StepMemory::for_drafting() const {
    ForwardMemory drafting = forward;
    if (draft_page_tables) {
        for (KvCache& cache : drafting.drafter.caches) cache.page_tables = draft_page_tables;
    }
    return drafting;
}

int32_t Capacity::ring_pages(int32_t window) const {
    return snapshot_pages(window) + ceil_div(std::max(prompt_rows, max_generated_rows), page_tokens);
}

int32_t Capacity::hidden_rows() const {
    return std::max(logit_rows, std::min(prompt_rows, most_hidden_rows));
}

BatchShape padded_shape(RowKind kind, const BatchCounts& counts, Outputs outputs, const Capacity& capacity) {
    const int32_t coarse = power_of_two_above(counts.rows);
    if (kind == RowKind::generated) {
        const int32_t spans = std::min(power_of_two_above(counts.spans), capacity.slots);
        return {kind, coarse, spans, counts.outputs == 0 ? 0 : std::min(coarse, capacity.logit_rows)};
    }
    const int32_t step = coarse <= 64 ? std::max(coarse, 4) : std::max(64, coarse / 32);
    const int32_t most_outputs = outputs == Outputs::hidden ? capacity.hidden_rows() : capacity.logit_rows;
    return {kind, std::min(round_up(counts.rows, step), capacity.prompt_rows), counts.spans == 1 ? 1 : capacity.slots,
            counts.outputs == 0 ? 0 : std::min(power_of_two_above(counts.outputs), most_outputs)};
}

StepMemory lay_out(const Networks& networks, const Device& device, const Capacity& capacity, Arena& arena,
                   uint64_t known_workspace_bytes) {
    const Model& model = networks.model;
    const Model no_layers;
    const Model& drafting = networks.drafter ? networks.drafter->stack : no_layers;
    const int32_t generated_outputs = std::min(capacity.logit_rows, max_generated_rows);
    const BatchShape generated{RowKind::generated, max_generated_rows, std::min(capacity.slots, max_generated_rows),
                               generated_outputs};
    const BatchShape prompt{RowKind::prompt, capacity.prompt_rows, capacity.slots, capacity.hidden_rows()};
    const uint64_t rows = std::max(generated.rows, prompt.rows);
    const Partition& partition = model.partition;
    const uint64_t vocabulary = partition.is_main() ? model.vocabulary() : 0;
    const auto activation_bytes = [&](ActivationRole role, int32_t width) {
        return std::max(device.activation_bytes(generated, role, width), device.activation_bytes(prompt, role, width));
    };

    const VisionEncoder* vision = networks.vision.get();
    const int32_t cell_patches = vision ? vision->patch.cell_patches() : 1;
    const int32_t patches = vision ? cell_patches * vision_shape(capacity.image_tokens).rows : 0;
    const int32_t patch_width = vision ? vision->width : 0;
    const auto image_bytes = [&](ActivationRole role, bool widest) -> uint64_t {
        if (!vision) return 0;
        return std::max(
            device.activation_bytes(vision_shape(patches), role, widest ? vision->widest : patch_width),
            device.activation_bytes(vision_shape(patches / cell_patches), role, cell_patches * patch_width));
    };

    StepMemory memory;
    // The batch's description is contiguous, so that one transfer carries it.
    BatchTables& tables = memory.tables;
    tables.counts = arena.take(sizeof(BatchCounts));
    tables.spans = arena.take(capacity.slots * sizeof(BatchSpan));
    tables.output_rows = arena.take(capacity.hidden_rows() * sizeof(int32_t));
    tables.rows = arena.take(rows * sizeof(BatchRow));
    tables.pages_per_slot = capacity.pages();
    const uint64_t table_bytes = sizeof(int32_t) * capacity.slots * tables.pages_per_slot;
    tables.page_tables = arena.take(table_bytes);
    if (networks.sparse_history) memory.draft_page_tables = arena.take(table_bytes);

    ForwardMemory& forward = memory.forward;
    const int32_t width = std::max(model.width(), drafting.width());
    const int32_t projected_width = std::max(model.projected_width(), drafting.projected_width());
    forward.target.residual =
        arena.take(sizeof(float) * std::max(rows * model.width(), uint64_t{1} * patches * patch_width));
    forward.normed =
        arena.take(std::max(activation_bytes(ActivationRole::input, width), image_bytes(ActivationRole::input, false)));
    // A drafter may join a token's embedding to a hidden state.
    const int32_t mixed_width =
        std::max({model.mixed_width(), drafting.mixed_width(), networks.drafter ? 2 * width : 0});
    forward.mixed = arena.take(
        std::max(activation_bytes(ActivationRole::input, mixed_width), image_bytes(ActivationRole::input, true)));
    // A verification uses little of what a prompt's projections need, so its logs take the rest.
    if (capacity.verified_rows > 0) {
        const BatchShape verified{RowKind::generated, capacity.verified_rows, 1, 0};
        forward.log_stride =
            round_up(device.activation_bytes(verified, ActivationRole::output, projected_width), address_alignment);
    }
    forward.projected = arena.take(
        std::max({activation_bytes(ActivationRole::output, projected_width), image_bytes(ActivationRole::output, true),
                  forward.log_stride * (1 + model.recurrent_layers() + drafting.recurrent_layers())}));
    if (vision) lay_out_vision(*vision, patches, arena, memory);
    forward.target.log = forward.projected + forward.log_stride;
    forward.drafter.log = forward.target.log + forward.log_stride * model.recurrent_layers();
    if (networks.drafts) forward.drafts = arena.take(draft_bytes);
    if (networks.drafter) {
        forward.drafter.residual = arena.take(rows * drafting.width() * sizeof(float));
        forward.draft_states = arena.take(networks.drafter->state_bytes * capacity.slots);
        forward.short_logits = arena.take(sizeof(float) * generated_outputs * networks.short_head_rows);
    }
    forward.side = arena.take(sizeof(float) * rows * std::max(model.side_width(), drafting.side_width()));
    lay_out_streams(model, rows, arena, forward.target);
    lay_out_streams(drafting, rows, arena, forward.drafter);
    if (const NgramTable* table = model.ngrams())
        forward.ngram_rows = arena.take(sizeof(float) * rows * table->width());
    if (model.adds_aside() || drafting.adds_aside()) {
        for (Address& aside : forward.asides) aside = arena.take(sizeof(float) * rows * width);
    }
    if (model.keeps_input() || drafting.keeps_input())
        forward.kept = arena.take(activation_bytes(ActivationRole::input, width));
    forward.choices = arena.take(sizeof(op::Choice) * rows * std::max(model.choices(), drafting.choices()));
    if (networks.offloads || networks.divides_experts)
        memory.exchange = arena.take(Offload::exchange_bytes(networks, capacity));
    forward.hidden = arena.take(sizeof(float) * capacity.hidden_rows() * width);
    forward.logits = arena.take(sizeof(float) * capacity.logit_rows * vocabulary);
    if (const std::optional<Range>& slice = model.head_slice) {
        const uint64_t token_bytes = sizeof(float) * capacity.logit_rows;
        memory.gathered_logits = arena.take(token_bytes * (partition.is_main() ? vocabulary : slice->count));
        forward.slice_logits = memory.gathered_logits + (partition.is_main() ? token_bytes * slice->first : 0);
    }
    if (partition.by_tensor) {
        const uint64_t bytes = rows * model.width() * sizeof(float);
        for (Address& partial : forward.reduce.partials) partial = arena.take(bytes);
        for (int32_t other = 0; other < partition.count(); ++other) {
            if (other != partition.index) forward.reduce.inbox[other] = arena.take(bytes);
        }
    }

    op::Sample& sample = memory.sample;
    sample = {.logits = forward.logits, .vocabulary = model.vocabulary()};
    sample.requests = arena.take(generated_outputs * sizeof(SampleRequest));
    sample.adjustments = arena.take(std::min(capacity.slots, generated_outputs) * vocabulary * sizeof(LogitAdjustment));
    sample.masks = arena.take(generated_outputs * ceil_div(vocabulary, 32) * sizeof(uint32_t));
    sample.tokens = arena.take(generated_outputs * sizeof(int32_t));

    const uint64_t state = forward.target.slot_stride = forward.drafter.slot_stride = memory.state_bytes =
        state_bytes(networks);
    forward.target.states = arena.take(state * capacity.slots);
    forward.drafter.states = forward.target.states + model.state_bytes();
    for (int32_t slot = 0; slot < capacity.slots; ++slot) memory.states.push_back(forward.target.states + slot * state);
    for (int32_t i = 0; i < capacity.snapshots; ++i) memory.states.push_back(arena.take(state));
    for (const LayerNeeds::Cache& cache : model.caches())
        lay_out_cache(cache, cache.group, capacity, arena, memory, forward.target);
    for (const LayerNeeds::Cache& cache : drafting.caches())
        lay_out_cache(cache, {CacheGroup::Kind::drafter}, capacity, arena, memory, forward.drafter);
    if (const uint64_t bytes = capacity.copies_kv ? kv_copy_bytes(model, capacity) : 0; bytes > 0)
        forward.target.kv_copy = arena.take(bytes);
    memory.workspace_bytes =
        known_workspace_bytes > 0
            ? known_workspace_bytes
            : std::max({workspace_bytes(networks, device, memory, generated),
                        workspace_bytes(networks, device, memory, prompt),
                        vision ? vision_workspace_bytes(*vision, device, memory.vision, patches) : 0});
    memory.workspace = arena.take(memory.workspace_bytes);
    return memory;
}

}  // namespace quern
