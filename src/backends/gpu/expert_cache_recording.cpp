#include "backends/gpu/expert_cache_recording.h"

#include <algorithm>
#include <map>
#include <utility>

#include "backends/gpu/layouts.h"
#include "base/fail.h"

namespace quern::gpu {
namespace {

/// With so many rows for each expert on average, few experts are left out, even where the routing is skewed.
constexpr int32_t least_streamed_rows_per_expert = 16;
/// Where the host knows the chosen experts, the others cost nothing. With fewer rows, the copies are too scattered.
constexpr int32_t least_streamed_rows_per_chosen_expert = 4;

// Among ExpertCache::parts.
constexpr size_t down_part = 2;
constexpr size_t first_bias_part = 3;

/// A network without a gate starts at the up matrix.
size_t first_part_of(const Network& network) {
    return down_part - network.gate_up.size();
}

int32_t expert_bytes(const Runtime& runtime, const PackedMatrix& matrix) {
    const uint64_t bytes = packed_bytes(matrix.type, matrix.rows, matrix.columns, runtime.weights().uses_panels());
    if (bytes % 16 != 0 || bytes > INT32_MAX) fail("an expert's matrix of {} bytes cannot be cached", bytes);
    return static_cast<int32_t>(bytes);
}

/// A recording that only measures has null pointers, which stay null.
template <class T>
T* offset_by(T* start, int64_t count) {
    return start == nullptr ? nullptr : start + count;
}

}  // namespace

CacheArgs cache_args(const op::Experts& op, const OperandResolver& operands) {
    const op::ExpertCache& cache = op.cache;
    if (cache.slots == 0) return {};
    if (cache.slots < op.count || cache.slots > op::ExpertCache::most_slots)
        fail("a cache for layers of {} experts cannot have {} slots", op.count, cache.slots);
    const ExpertCacheLayout layout(cache, op.count);
    CacheArgs args{{.batch = operands.batch,
                    .choices = {operands.at<op::Choice>(op.choices), op.used},
                    .experts = op.count,
                    .slot_count = cache.slots,
                    .first_key = cache.layer * op.count,
                    .using_rows = std::max(1, cache.slots / (cache.layers * op.used)),
                    .header = operands.at<ExpertCacheHeader>(cache.state),
                    .slots = operands.at<int32_t>(cache.state + layout.slots),
                    .keys = operands.at<int32_t>(cache.state + layout.keys),
                    .uses = operands.at<uint32_t>(cache.state + layout.uses),
                    .moves = operands.at<int32_t>(cache.state + layout.moves)}};
    std::ranges::transform(cache.parts, args.parts, [&](Address part) { return operands.at<std::byte>(part); });
    return args;
}

CachedNetwork record_caching(const Runtime& runtime, Recording& recording, const ExpertsArgs& op,
                             const ExpertLookup& lookup) {
    const MissedExperts missed{lookup.moves, lookup.header == nullptr ? nullptr : &lookup.header->move_count,
                               offset_by(lookup.slots, lookup.first_key)};
    ExpertCopy copy{.experts = std::min(op.count, op.batch.shape.rows * op.choices.used), .missed = missed};
    const auto move_to_cache = [&](PackedMatrix& matrix, size_t part) {
        if (matrix.data == nullptr) return;
        copy.parts[copy.part_count++] = {runtime.kernel_address(matrix.data), op.cache.parts[part],
                                         expert_bytes(runtime, matrix)};
        matrix.data = op.cache.parts[part];
    };
    Network cached = op.routed;
    for (size_t i = 0; i < cached.gate_up.size(); ++i) {
        move_to_cache(cached.gate_up[i], first_part_of(cached) + i);
        // The products find a bias by the same number as its matrix.
        const float*& bias = cached.activation.biases[i];
        if (bias == nullptr) continue;
        std::byte* slots = op.cache.parts[first_bias_part + first_part_of(cached) + i];
        copy.parts[copy.part_count++] = {reinterpret_cast<const std::byte*>(bias), slots,
                                         static_cast<int32_t>(sizeof(float)) * cached.gate_up[i].rows};
        bias = reinterpret_cast<const float*>(slots);
    }
    move_to_cache(cached.down, down_part);
    CachedNetwork result{cached};
    if (runtime.is_small_batch(op.batch.shape) && op.routed.down.data != nullptr) {
        result.unfetched = std::exchange(copy.parts[--copy.part_count], {});
        result.missed = missed;
        copy.missed.slots = nullptr;
    }
    recording.add(recording.kernels.look_up_experts(lookup));
    recording.add(recording.kernels.copy_experts(copy, runtime.traits()));
    return result;
}

bool streams_past_cache(const ExpertsArgs& op) {
    const int32_t rows = op.batch.shape.rows;
    // A recording that only measures must leave room for either.
    const bool may_know_chosen = op.chosen != nullptr || op.choices.table == nullptr;
    const int32_t least_rows = may_know_chosen ? least_streamed_rows_per_chosen_expert : least_streamed_rows_per_expert;
    return op.cache.present() && rows > max_generated_rows && rows * op.choices.used >= least_rows * op.count;
}

const std::byte* record_streaming(const Runtime& runtime, Recording& recording, const ExpertsArgs& op, size_t matrix,
                                  int32_t first, int32_t count) {
    const Network& routed = op.routed;
    const PackedMatrix& weights = matrix < routed.gate_up.size() ? routed.gate_up[matrix] : routed.down;
    const int32_t bytes = expert_bytes(runtime, weights);
    const int32_t* slots = offset_by(op.cache.lookup.slots, op.cache.lookup.first_key);
    std::byte* stack = recording.fetch(offset_by(weights.data, int64_t{first} * bytes), uint64_t{1} * count * bytes);
    recording.add(
        recording.kernels.copy_experts({.parts = {{op.cache.parts[first_part_of(routed) + matrix], stack, bytes}},
                                        .part_count = 1,
                                        .slots = offset_by(slots, first),
                                        .experts = count},
                                       runtime.traits()));
    // That kernel and the fetch fill different places of the stack, so only the product waits for the fetch.
    Fetch& fetch = recording.fetches.back();
    fetch.reader = recording.launches.size();
    fetch.experts = {first, count, op.count, slots, op.chosen};
    return stack;
}

void leave_out_unwanted_experts(Transfers& transfers, std::span<Fetch> fetches) {
    std::map<const int32_t*, std::vector<int32_t>> tables;
    for (const Fetch& fetch : fetches) {
        for (const int32_t* table : {fetch.experts.cache_slots, fetch.experts.chosen}) {
            if (table != nullptr) tables[table].resize(fetch.experts.in_layer);
        }
    }
    if (tables.empty()) return;
    for (auto& [place, table] : tables)
        transfers.read(reinterpret_cast<const std::byte*>(place), std::as_writable_bytes(std::span(table)));
    transfers.finish();

    for (Fetch& fetch : fetches) {
        const Fetch::Experts& experts = fetch.experts;
        if (experts.count == 0) continue;
        const auto is_wanted = [&](int32_t expert) {
            return (experts.cache_slots == nullptr || tables.at(experts.cache_slots)[expert] < 0) &&
                   (experts.chosen == nullptr || tables.at(experts.chosen)[expert] != 0);
        };
        const uint64_t bytes = fetch.bytes / experts.count;
        fetch.pieces.clear();
        for (int32_t i = 0; i < experts.count; ++i) {
            if (!is_wanted(experts.first + i)) continue;
            if (i == 0 || !is_wanted(experts.first + i - 1)) fetch.pieces.push_back({i * bytes, 0});
            fetch.pieces.back().bytes += bytes;
        }
    }
}

}  // namespace quern::gpu
