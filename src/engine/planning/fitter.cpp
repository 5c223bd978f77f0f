#include "engine/planning/fitter.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/fail.h"
#include "base/system.h"
#include "base/units.h"
#include "device/loader.h"
#include "engine/image_encoder.h"
#include "engine/planning/streaming_batch.h"
#include "formats/projector.h"

namespace quern {
namespace {

constexpr int32_t least_context = 256;
constexpr int32_t roomy_context = 49152;
constexpr int32_t levelling_rounds = 3;

uint64_t left_of(uint64_t whole, uint64_t taken) {
    return whole - std::min(whole, taken);
}

bool is_remote(const DeviceInfo& device) {
    return std::string_view(device.name).find('@') != std::string_view::npos;
}

/// The smallest batch, among halves of this one, that still uses an op::KvCopy; 0 if none does.
int32_t least_rows_with_kv_copy(const Model& model, Capacity capacity) {
    int32_t least = 0;
    for (; kv_copy_bytes(model, capacity) > 0; capacity.prompt_rows /= 2) least = capacity.prompt_rows;
    return least;
}

/// The shares that would leave as much room on each device.
std::vector<double> levelled_shares(const Attempt& attempt) {
    const size_t count = attempt.cuts.size() - 1;
    std::vector<double> shares;
    double movable = 0;
    for (const DevicePlan& planned : attempt.devices) {
        shares.push_back(static_cast<double>(planned.budget_bytes) - static_cast<double>(planned.bytes()));
        for (const MemoryUse& use : planned.uses)
            movable += use.name == "weights" || use.name == "kv_cache" || use.name == "states"
                           ? static_cast<double>(use.bytes)
                           : 0;
    }
    const double mean = std::accumulate(shares.begin(), shares.end(), 0.0) / static_cast<double>(count);
    for (size_t i = 0; i < count; ++i)
        shares[i] = std::max(0.0, attempt.cuts[i + 1] - attempt.cuts[i] + (shares[i] - mean) / movable);
    return shares;
}

}  // namespace

std::optional<bool> Fitter::has_display(const DeviceInfo& device) {
    if (device.hypothetical) return false;
    return is_remote(device) ? std::nullopt : drives_display(device.bus_address);
}

uint64_t Fitter::default_margin(const DeviceInfo& device) {
    if (device.kind != DeviceKind::gpu) return 0;
    return std::min<uint64_t>((has_display(device).value_or(true) ? 1024 : 256) * mebibyte, device.total_bytes / 4);
}

Fitter::Fitter(const ModelFile& file, const EngineSettings& settings, const DeviceSet& device_set,
               std::span<Device* const> devices, const std::vector<double>& speeds)
    : outline(outline_of(file, *devices.back())),
      file_(file),
      settings_(settings),
      device_set_(device_set),
      devices_(devices),
      shares_(device_set.shares.empty() ? speeds : device_set.shares),
      host_(find_device("CPU")) {
    wanted_context = settings.context > 0 ? settings.context : outline.trained_context;
    comfortable = settings.context > 0 ? wanted_context : std::min(wanted_context, comfortable_context);
    for (const Device* device : devices) budgets.push_back({device->info()});
    const FitSettings& fit = settings.fit;
    const auto takes_host = [](const DeviceInfo& device) {
        return !has_dedicated_memory(device) && !is_remote(device);
    };
    const auto give_back = [&](DeviceInfo& info) {
        const auto freed = fit.freed_bytes.find(info.name);
        info.free_bytes += info.taken_overhead_bytes + (freed == fit.freed_bytes.end() ? 0 : freed->second);
        info.free_bytes = std::min(info.free_bytes, info.total_bytes);
    };
    for (size_t i = 0; i < budgets.size(); ++i) {
        DeviceInfo& info = budgets[i].device;
        if (takes_host(info)) {
            host_index_ = i;
            info.free_bytes = std::min(info.free_bytes, host_.free_bytes);
        }
        give_back(info);
        info.free_bytes /= std::ranges::count_if(budgets, [&](const DevicePlan& other) {
            return takes_host(info) ? takes_host(other.device) : std::string_view(other.device.name) == info.name;
        });
        budgets[i].budget_bytes = device_set.margins.empty()
                                      ? std::min(left_of(info.free_bytes, default_margin(info)), fit.limit_bytes)
                                      : left_of(std::min(info.free_bytes, fit.limit_bytes), device_set.margins[i]);
    }
    give_back(host_);
}

std::vector<double> Fitter::cuts_of(std::vector<double> shares) const {
    if (!device_set_.by_tensor && !outline.splits_by_layer()) {
        std::ranges::fill(shares, 0);
        shares.back() = 1;
    }
    std::vector<double> cuts{0};
    std::partial_sum(shares.begin(), shares.end(), std::back_inserter(cuts));
    for (double& cut : cuts) cut /= cuts.back();
    return cuts;
}

Attempt Fitter::attempt(Arrangement arrangement, TensorType kv_type, bool last_resort) const {
    const int32_t least_rows = arrangement.placement.offloads() && !last_resort ? least_streaming_rows : 512;
    arrangement.by_tensor = device_set_.by_tensor;
    arrangement.cuts = cuts_of(shares_);
    Attempt best = attempt_as_cut(arrangement, kv_type, least_rows);
    if (devices_.size() == 1 || !device_set_.shares.empty()) return best;
    Attempt last = best;
    for (int32_t round = 0; round < levelling_rounds && (best.reach < wanted_context || best.shrunk); ++round) {
        arrangement.cuts = cuts_of(levelled_shares(last));
        last = attempt_as_cut(arrangement, kv_type, least_rows);
        last.levelled = true;
        if (std::pair(last.reach, !last.shrunk) > std::pair(best.reach, !best.shrunk) || best.reach == 0) best = last;
    }
    return best;
}

Capacity Fitter::first_capacity(const Attempt& attempt, TensorType kv_type) const {
    const DeviceInfo& main = budgets.back().device;
    const bool gpu = main.kind == DeviceKind::gpu;
    int32_t rows = main.preferred_prompt_rows;
    // A pipeline is only full while it holds a batch for each device.
    if (devices_.size() > 1 && !attempt.by_tensor) rows = std::min(rows, std::max(512, rows / 4));
    if (outline.has_bidirectional_images) rows = std::max(rows, round_up(image_grid(attempt).most_tokens, page_tokens));
    return {.context = comfortable,
            .slots = settings_.slots > 0 ? settings_.slots
                     : gpu               ? 8
                                         : 4,
            .snapshots = !attempt.takes_snapshots ? 0
                         : gpu                    ? 4
                                                  : 2,
            .prompt_rows = settings_.prompt_rows > 0 ? settings_.prompt_rows : rows,
            .key_type = settings_.key_type.value_or(kv_type),
            .value_type = settings_.value_type.value_or(kv_type),
            .copies_kv = settings_.fit.copies_kv.value_or(false) && can_copy_kv()};
}

ImageGrid Fitter::image_grid(const Attempt& attempt) const {
    if (!attempt.projector) return {};
    ImageGrid grid = image_grid_of(*attempt.projector, settings_.vision.least_tokens, settings_.vision.most_tokens);
    grid.most_tokens = std::min(grid.most_tokens, wanted_context);
    return grid;
}

Attempt Fitter::attempt_as_cut(const Arrangement& arrangement, TensorType kv_type, int32_t least_rows) const {
    const size_t count = devices_.size();
    Attempt result{{arrangement}};
    result.drafting = possible_drafting(arrangement, outline);
    // The tokenizer, the file's keys and the libraries.
    result.program_bytes = 32 * mebibyte + uint64_t{320} * outline.vocabulary();
    std::vector<Networks> networks;
    std::vector<Arena> weights(count);
    for (size_t i = 0; i < count; ++i) {
        Arena host_weights;
        const Networks& placed =
            networks.emplace_back(file_, result, settings_.speculation, i, *devices_[i], weights[i], host_weights);
        result.host_weight_bytes += host_weights.used();
        result.takes_snapshots |= settings_.cache.checkpoints > 0 && needs_snapshots(placed);
    }
    Capacity& capacity = result.capacity = first_capacity(result, kv_type);
    for (const Networks& placed : networks) {
        result.program_bytes += Offload::host_bytes(placed, capacity);
    }
    if (capacity.copies_kv) least_rows = std::max(least_rows, least_rows_with_kv_copy(outline, capacity));
    std::vector<uint64_t> workspaces(count);
    result.snapshot_bytes.resize(count);
    result.kv_copy_bytes.resize(count);
    const auto fits = [&](const std::vector<DevicePlan>& limits) {
        const auto rows = [&](int32_t each) {
            return std::min<int32_t>(static_cast<int32_t>(std::bit_ceil(1U * capacity.slots * each)),
                                     max_generated_rows);
        };
        capacity.verified_rows = networks.back().speculates ? rows(1 + most_draft_tokens) : 0;
        capacity.logit_rows = std::max({settings_.logit_rows, capacity.verified_rows, rows(1)});
        result.images = image_grid(result);
        // An image whose cells see each other is one batch.
        if (outline.has_bidirectional_images)
            result.images.most_tokens = std::min(result.images.most_tokens, capacity.prompt_rows);
        capacity.image_tokens = result.images.most_tokens;
        result.devices = budgets;
        bool all = true;
        for (size_t i = 0; i < count; ++i) {
            Arena arena;
            const StepMemory memory = lay_out(networks[i], *devices_[i], capacity, arena, workspaces[i]);
            workspaces[i] = memory.workspace_bytes;
            const uint64_t pages = memory.kv_bytes(capacity);
            result.snapshot_bytes[i] = memory.snapshot_bytes();
            result.kv_copy_bytes[i] = can_copy_kv() ? kv_copy_bytes(networks[i].model, capacity) : 0;
            const uint64_t states = memory.state_bytes * capacity.slots + memory.snapshot_bytes() * capacity.snapshots;
            DevicePlan& planned = result.devices[i];
            planned.uses = {{"weights", weights[i].used()},
                            {"kv_cache", pages},
                            {"states", states},
                            {"scratch", arena.used() - pages - states},
                            {"driver", planned.device.overhead_bytes}};
            if (i == host_index_) add_host_uses(result, planned);
            all = all && planned.bytes() <= limits[i].budget_bytes;
        }
        return all;
    };
    for (const bool for_roomy : {false, true}) {
        // More context is worth more than snapshots and slots, but not than the speed of large batches.
        if (for_roomy) capacity.context = std::max(comfortable, std::min(wanted_context, roomy_context));
        while (!fits(budgets) && shrink(capacity, for_roomy ? capacity.prompt_rows : least_rows)) {
            result.shrunk = true;
            std::ranges::fill(workspaces, 0);
        }
    }
    // The host's memory is shared with everything else that runs, so a default takes only half of what is left.
    std::vector<DevicePlan> rooms = result.devices;
    for (DevicePlan& room : rooms)
        room.budget_bytes -= has_dedicated_memory(room.device) ? 0 : left_of(room.budget_bytes, room.bytes()) / 2;
    const int32_t least = std::min(least_context, wanted_context);
    const int32_t most = largest_that(least, wanted_context, [&](int32_t context) {
        capacity.context = context;
        return fits(rooms);
    });
    result.reach = most < least ? 0 : most;
    capacity.context = settings_.context > 0 ? wanted_context : std::max(most, least);
    fits(budgets);
    return result;
}

bool Fitter::shrink(Capacity& capacity, int32_t least_rows) const {
    int32_t* lessened = capacity.snapshots > 1                                            ? &capacity.snapshots
                        : settings_.slots == 0 && capacity.slots > 1                      ? &capacity.slots
                        : settings_.prompt_rows == 0 && capacity.prompt_rows > least_rows ? &capacity.prompt_rows
                                                                                          : nullptr;
    if (lessened != nullptr) *lessened /= 2;
    return lessened != nullptr;
}

void Fitter::add_host_uses(const Attempt& attempt, DevicePlan& host) const {
    if (attempt.placement.offloads() && !attempt.placement.mapped)
        host.uses.push_back({"host_weights", attempt.host_weight_bytes});
    if (attempt.projector) host.uses.push_back({"images", ImageEncoder::host_bytes(outline, attempt.images)});
    host.uses.push_back({"program", attempt.program_bytes});
}

bool Fitter::outgrows_host(const Attempt& attempt) const {
    uint64_t bytes = attempt.host_weight_bytes + attempt.program_bytes;
    for (const DevicePlan& planned : attempt.devices) {
        if (!has_dedicated_memory(planned.device) && !is_remote(planned.device))
            bytes += std::ranges::find(planned.uses, "weights", &MemoryUse::name)->bytes;
    }
    return bytes > host_.total_bytes;
}

void Fitter::add_caches(Attempt& attempt) const {
    if (std::ranges::all_of(budgets, has_dedicated_memory, &DevicePlan::device) && attempt.capacity.snapshots > 0) {
        uint64_t more = 32 - attempt.capacity.snapshots;
        for (size_t i = 0; i < budgets.size(); ++i)
            more = std::min(more, left_of(budgets[i].budget_bytes, attempt.devices[i].bytes()) / 2 /
                                      std::max<uint64_t>(attempt.snapshot_bytes[i], 1));
        attempt.capacity.snapshots += static_cast<int32_t>(more);
        for (size_t i = 0; i < budgets.size(); ++i)
            std::ranges::find(attempt.devices[i].uses, "states", &MemoryUse::name)->bytes +=
                more * attempt.snapshot_bytes[i];
    }
    if (!host_index_) add_host_uses(attempt, attempt.devices.emplace_back(DevicePlan{host_, host_.free_bytes}));
    DevicePlan& host = attempt.devices[host_index_.value_or(budgets.size())];
    if (host.bytes() > host.budget_bytes) {
        fail(
            "the weights that {} has no room for need {} on the host, which has {} free; a smaller file would fit, "
            "and --map-weights on would read them from the disk",
            budgets[0].device.name, format_bytes(host.bytes()), format_bytes(host.budget_bytes));
    }
    const CacheSettings& cache = settings_.cache;
    const uint64_t spare = left_of(std::min(host.budget_bytes, settings_.fit.limit_bytes), host.bytes());
    const uint64_t asked = cache.checkpoints > 0 ? cache.host_bytes : 0;
    // Whatever is not taken holds mapped weights.
    const uint64_t default_most = spare / (attempt.placement.mapped ? 8 : 2);
    attempt.host_cache_bytes = cache.insists_on_host_bytes ? asked : std::min(asked, default_most);
    host.uses.push_back({"prompt_cache", std::min(attempt.host_cache_bytes, spare)});
    if (attempt.host_cache_bytes > spare)
        attempt.reasons.push_back(
            fmt::format("--cache-ram allows more than the {} that the host can spare", format_bytes(spare)));
}

bool Fitter::can_copy_kv() const {
    return on_gpus() && std::ranges::none_of(device_set_.devices, [](const NamedDevice& device) {
               return device.options[KernelFamily::attention].level == KernelLevel::plain;
           });
}

void Fitter::add_kv_copy(Attempt& attempt) const {
    const bool is_of_use = std::ranges::max(attempt.kv_copy_bytes) > 0;
    attempt.capacity.copies_kv &= is_of_use;
    if (!is_of_use) return;
    bool has_room = true;
    for (size_t i = 0; i < budgets.size(); ++i) {
        const DevicePlan& planned = attempt.devices[i];
        const uint64_t bytes = attempt.kv_copy_bytes[i];
        const uint64_t largest = planned.device.largest_buffer_bytes;
        if (attempt.capacity.copies_kv && bytes > largest) {
            fail("--kv-copy on needs {} in one buffer, and {} allows {}; leave it out, or take a smaller -c",
                 format_bytes(bytes), planned.device.name, format_bytes(largest));
        }
        has_room &= bytes <= std::min(left_of(planned.budget_bytes, planned.bytes()) / 2, largest);
    }
    if (!has_room || settings_.fit.copies_kv.has_value()) return;
    attempt.capacity.copies_kv = true;
    for (size_t i = 0; i < budgets.size(); ++i)
        std::ranges::find(attempt.devices[i].uses, "scratch", &MemoryUse::name)->bytes += attempt.kv_copy_bytes[i];
}

bool Fitter::on_gpus() const {
    return std::ranges::none_of(budgets, [](const DevicePlan& budget) {
        return budget.device.kind == DeviceKind::cpu || is_reference(budget);
    });
}

}  // namespace quern
