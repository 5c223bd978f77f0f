#include "engine/planning/plan.h"

#include <algorithm>

#include "base/fail.h"
#include "base/system.h"
#include "base/units.h"
#include "engine/offload.h"
#include "engine/planning/fitter.h"
#include "engine/planning/streaming_batch.h"
#include "formats/projector.h"
#include "models/registry.h"

namespace quern {
namespace {

/// Weights on the host slow every token, so a context of this size is not worth them.
constexpr int32_t tolerable_context = 16384;
/// A second drafter gains little, so one that nobody asked for must leave this much.
constexpr int32_t context_beside_two_drafters = 131072;

class Planner {
public:
    Planner(const ModelFile& file, const EngineSettings& settings, const DeviceSet& device_set,
            std::span<Device* const> devices, const std::vector<double>& speeds)
        : file_(file),
          settings_(settings),
          fit_(settings.fit),
          device_set_(device_set),
          devices_(devices),
          speeds_(speeds),
          fitter_(file, settings, device_set, devices, speeds),
          first_(fitter_.budgets[0].device),
          layers_(static_cast<int32_t>(fitter_.outline.layers.size())),
          has_experts_(fitter_.outline.choices() > 0),
          wanted_(fitter_.wanted_context),
          draftings_(drafting_choices(file, settings.speculation)) {
        if (!settings.vision.path.empty()) take_projector();
    }

    Plan plan() const {
        Attempt best = with_streaming_batch(choose());
        if (best.placement.caches_experts() && fitter_.outgrows_host(best)) return plan_without_cache();
        if (may_choose_mapping() && fitter_.outgrows_host(best)) {
            EngineSettings mapped = settings_;
            mapped.fit.maps_weights = true;
            return Planner(file_, mapped, device_set_, devices_, speeds_).plan();
        }
        if (!suffices(best)) refuse(best);
        // A model that is to be unloaded first may hold the room.
        if (best.placement.mapped && fit_.freed_bytes.empty()) Offload::require_room_to_map(best.host_weight_bytes);
        fitter_.add_caches(best);
        fitter_.add_kv_copy(best);
        explain(best);
        return best;
    }

private:
    /// A cache keeps all experts on the host, and whole layers only those that the card has no room for.
    Plan plan_without_cache() const {
        EngineSettings in_layers = settings_;
        in_layers.fit.caches_experts = false;
        in_layers.fit.cached_expert_share = 0;
        Plan chosen = Planner(file_, in_layers, device_set_, devices_, speeds_).plan();
        chosen.reasons.emplace_back("no cache of experts: the host's memory cannot hold them all");
        return chosen;
    }

    /// One that nobody asked for must not stop the model.
    void take_projector() {
        try {
            ModelFile projector = open_projector(settings_.vision.path, settings_.vision.maps);
            require_projector_of(file_, architecture_of(file_).projectors, projector);
            Arena unused;
            Weights weights(projector, *devices_[0], unused, unused);
            bind_vision_encoder(weights, fitter_.outline.width());
            projector_ = std::move(projector);
        } catch (const Error& error) {
            if (settings_.vision.required) throw;
            projector_fault_ = error.what();
        }
    }

    bool suffices(const Attempt& attempt) const { return attempt.reach >= (settings_.context > 0 ? wanted_ : 1); }
    bool on_cards() const {
        return std::ranges::all_of(fitter_.budgets, Fitter::has_dedicated_memory, &DevicePlan::device);
    }

    /// A GPU that runs on the CPU follows the flags too, for tests.
    bool can_offload() const { return fitter_.on_gpus(); }

    bool maps() const { return fit_.maps_weights.value_or(false); }
    bool may_choose_mapping() const {
        return !fit_.maps_weights && fit_.may_offload && !device_set_.by_tensor &&
               std::ranges::none_of(fitter_.budgets, Fitter::is_reference) && !settings_.device_options.locks_memory;
    }

    std::optional<int32_t> asked_host_layers() const {
        return has_experts_ ? fit_.host_expert_layers : fit_.host_dense_layers;
    }

    Placement asked_placement() const {
        if (maps() && device_set_.by_tensor) fail("-sm tensor maps no weights; split by layer");
        // It gives a matrix less room than the CPU's tiles take.
        if (maps() && std::ranges::any_of(fitter_.budgets, Fitter::is_reference))
            fail("the device Reference maps no weights");
        // Where the device's memory is the host's, the system should be free to keep any of the large matrices.
        if (maps() && !on_cards()) return offloading(layers_);
        if (!can_offload()) return {};
        const int32_t whole = std::max(0, layers_ - fit_.gpu_layers.value_or(layers_));
        Placement asked{std::max(whole, std::min(layers_, asked_host_layers().value_or(0))), whole};
        asked.mapped = maps() && asked.offloads();
        if (has_experts_ && fit_.cached_expert_share > 0 && !maps()) {
            if (asked.offloads())
                fail("a size for --expert-cache cannot go with -ngl or --cpu-moe, which place whole layers");
            asked = caching(fit_.cached_expert_share);
        }
        if (asked.offloads() && device_set_.by_tensor)
            fail(
                "-sm tensor keeps no weights on the host; leave out -ngl, --cpu-moe and --expert-cache, or split by "
                "layer");
        return asked;
    }

    /// Feed-forward matrices go first, since the fewest visits to the CPU then free the most.
    Placement offloading(int32_t steps) const {
        return {std::min(steps, layers_), std::max(0, steps - layers_), 0, maps()};
    }

    Placement caching(double share) const { return {layers_, 0, share}; }

    Attempt choose() const {
        Arrangement arrangement{draftings_.front(), projector_, asked_placement()};
        arrangement.cpu_may_assist = fit_.cpu_assists.value_or(true);
        Attempt best = fitter_.attempt(arrangement, TensorType::f16);
        if (best.reach == wanted_ && !best.shrunk) return best;
        for (const bool without_images : {false, true}) {
            if (without_images && (!projector_ || settings_.vision.required)) break;
            if (without_images) arrangement.projector.reset();
            for (const DraftingChoice& drafting : draftings_) {
                arrangement.drafting = drafting;
                best = fitter_.attempt(arrangement, TensorType::q8_0);
                const bool is_unasked_pair = drafting.with_mtp && !settings_.speculation.drafter;
                if (best.reach >= (is_unasked_pair
                                       ? std::max(fitter_.comfortable, std::min(wanted_, context_beside_two_drafters))
                                       : fitter_.comfortable))
                    return best;
            }
        }
        const bool placed = fit_.gpu_layers || asked_host_layers() || arrangement.placement.caches_experts() ||
                            !fit_.may_offload || device_set_.by_tensor;
        if (settings_.context == 0 && best.reach >= std::min(wanted_, tolerable_context)) return best;
        if (placed || !on_cards()) return fitter_.attempt(arrangement, TensorType::q8_0, true);
        // Drafts gain most where a step is slow.
        for (const DraftingChoice& smaller : draftings_) {
            if (smaller.kind != DrafterKind::none) arrangement.drafting = smaller;
        }
        if (has_experts_ && fit_.caches_experts.value_or(false) && !maps()) {
            if (Attempt cached = with_largest_cache(arrangement); cached.reach >= fitter_.comfortable) return cached;
        }
        Attempt least = least_offloaded(arrangement, false);
        arrangement.drafting = draftings_.back();
        for (const bool last_resort : {false, true}) {
            if (least.reach < fitter_.comfortable) least = least_offloaded(arrangement, last_resort);
        }
        return least.reach > best.reach || best.reach == 0 ? least : best;
    }

    /// With a larger batch, if that costs nothing but some more weights on the host. A pipeline wants small batches,
    /// and the CPU multiplies mapped weights where they lie.
    Attempt with_streaming_batch(Attempt usual) const {
        if (settings_.prompt_rows > 0 || devices_.size() > 1 || usual.placement.mapped || asked_placement().offloads())
            return usual;
        EngineSettings larger = settings_;
        larger.prompt_rows =
            streaming_batch(usual.host_weight_bytes, fitter_.budgets[0].budget_bytes, fitter_.free_host_bytes());
        if (larger.prompt_rows <= std::max(least_streaming_rows, usual.capacity.prompt_rows)) return usual;
        Attempt tried = Planner(file_, larger, device_set_, devices_, speeds_).choose();
        const auto kept = [](const Attempt& attempt) {
            return std::tuple(attempt.drafting.name(), attempt.projector.has_value(),
                              attempt.placement.caches_experts(), attempt.placement.mixer_layers);
        };
        if (tried.reach < fitter_.comfortable || kept(tried) != kept(usual)) return usual;
        return tried;
    }

    /// With everything on the host, if no less makes room for a comfortable context.
    Attempt least_offloaded(Arrangement arrangement, bool last_resort) const {
        const auto offloaded = [&](int32_t steps) {
            arrangement.placement = offloading(steps);
            return fitter_.attempt(arrangement, TensorType::q8_0, last_resort);
        };
        const auto too_few = [&](int32_t steps) { return offloaded(steps).reach < fitter_.comfortable; };
        return offloaded(too_few(2 * layers_) ? 2 * layers_ : 1 + largest_that(1, 2 * layers_ - 1, too_few));
    }

    /// With the smallest, if none leaves room for a comfortable context.
    Attempt with_largest_cache(Arrangement arrangement) const {
        constexpr int32_t sizes = 256;
        const auto cached = [&](int32_t size) {
            arrangement.placement = caching(static_cast<double>(size) / sizes);
            return fitter_.attempt(arrangement, TensorType::q8_0);
        };
        return cached(
            largest_that(2, sizes - 1, [&](int32_t size) { return cached(size).reach >= fitter_.comfortable; }));
    }

    [[noreturn]] void refuse(const Attempt& best) const {
        std::vector<std::string> remedies;
        if (best.reach > 0) remedies.push_back(fmt::format("-c {}", best.reach));
        const auto consider = [&](bool applies, const char* remedy, const auto& change) {
            EngineSettings changed = settings_;
            change(changed);
            if (applies && suffices(Planner(file_, changed, device_set_, devices_, speeds_).choose()))
                remedies.emplace_back(remedy);
        };
        consider(settings_.key_type || settings_.value_type, "-ctk q8_0 -ctv q8_0",
                 [](EngineSettings& trial) { trial.key_type = trial.value_type = std::nullopt; });
        consider(settings_.slots > 0 || settings_.prompt_rows > 0, "leaving out -np and -ub",
                 [](EngineSettings& trial) { trial.slots = trial.prompt_rows = 0; });
        consider(best.capacity.copies_kv, "--kv-copy off", [](EngineSettings& trial) { trial.fit.copies_kv = false; });
        consider(best.projector.has_value(), "--no-mmproj", [](EngineSettings& trial) { trial.vision.path.clear(); });
        consider(on_cards(), "leaving it to Quern to keep weights on the host", [](EngineSettings& trial) {
            trial.fit = {
                .copies_kv = trial.fit.copies_kv, .margins = trial.fit.margins, .limit_bytes = trial.fit.limit_bytes};
        });
        consider(!on_cards() && !device_set_.by_tensor && std::ranges::none_of(fitter_.budgets, Fitter::is_reference),
                 "--map-weights on", [](EngineSettings& trial) { trial.fit.maps_weights = true; });
        std::string advice = remedies.empty() ? "try a smaller file" : remedies[0] + " fits";
        for (size_t i = 1; i < remedies.size(); ++i) advice += ", and so does " + remedies[i];
        const DevicePlan& tightest = *std::ranges::max_element(best.devices, {}, [](const DevicePlan& planned) {
            return static_cast<int64_t>(planned.bytes() - planned.budget_bytes);
        });
        fail("{} needs {} on {}, which has {} to give; {}",
             settings_.context > 0 ? fmt::format("a context of {} tokens", wanted_) : "the model",
             format_bytes(tightest.bytes()), tightest.device.name, format_bytes(tightest.budget_bytes), advice);
    }

    std::string describe_split(const Attempt& chosen) const {
        std::string parts;
        for (int32_t i = 0; i < std::ssize(devices_); ++i) {
            const std::string part = chosen.by_tensor
                                         ? fmt::format("{:.0f}%", 100 * (chosen.cuts[i + 1] - chosen.cuts[i]))
                                         : std::to_string(Partition{i, false, chosen.cuts}.layers(layers_).count);
            parts += fmt::format("{}{} on {}", i > 0 ? ", " : "", part, chosen.devices[i].device.name);
        }
        return fmt::format("{} {}: {}", chosen.by_tensor ? "of each layer," : "of the layers,", parts,
                           !chosen.by_tensor && !fitter_.outline.splits_by_layer()
                               ? "since they read each other's caches; -sm tensor can divide them"
                           : !device_set_.shares.empty() ? "as asked"
                           : chosen.levelled             ? "to leave each as much room"
                                                         : "by their speed");
    }

    void explain(Attempt& chosen) const {
        const Capacity& capacity = chosen.capacity;
        const auto say = [&](bool applies, std::string reason) {
            if (applies) chosen.reasons.push_back(std::move(reason));
        };
        const bool all = capacity.context == wanted_;
        say(settings_.context == 0, fmt::format("a context of {} tokens: {}", capacity.context,
                                                all          ? "the model's own"
                                                : on_cards() ? "the most that fits"
                                                             : "more would crowd the host's memory"));
        const TensorType chosen_type = settings_.key_type ? capacity.value_type : capacity.key_type;
        say(!settings_.key_type || !settings_.value_type, chosen_type == TensorType::f16
                                                              ? "KV in f16: there is room"
                                                              : "KV in q8_0: f16 would take room from the context");
        const uint64_t copy_bytes = std::ranges::max(chosen.kv_copy_bytes);
        say(copy_bytes > 0 && fit_.copies_kv.value_or(true),
            fmt::format("{} f16 copy of a layer's KV for long prompts, of {}: {}", capacity.copies_kv ? "an" : "no",
                        format_bytes(copy_bytes),
                        fit_.copies_kv.has_value() ? "as asked"
                        : capacity.copies_kv       ? "there is room"
                                                   : "there is no room to spare"));
        say(copy_bytes == 0 && fit_.copies_kv.value_or(false),
            "--kv-copy has no effect: it needs a quantised KV cache, large batches (-ub) and GPU kernels that are not "
            "plain");
        say(settings_.slots == 0 || settings_.prompt_rows == 0,
            fmt::format("{} slots and batches of {}: {}", capacity.slots, capacity.prompt_rows,
                        chosen.shrunk ? "no more leave room for the context" : "what suits the device"));
        const std::string_view obstacle = chosen.drafting.obstacle;
        const bool drafts = chosen.drafting.kind != DrafterKind::none;
        say(drafts && chosen.drafting.name() != draftings_.front().name(),
            fmt::format("of two drafters only {} runs, to make room for the context", chosen.drafting.name()));
        const auto has_16_bits = [](const TensorInfo& tensor) { return type_info(tensor.type).block_bytes == 2; };
        say(chosen.drafting.kind == DrafterKind::dflash &&
                std::ranges::any_of(chosen.drafting.file->tensors(), has_16_bits),
            "DFlash's 16-bit matrices in Q4_0: drafting is bound by reading them");
        say(!drafts && draftings_.front().kind != DrafterKind::none,
            obstacle.empty() ? "the drafter is left out, to make room for the context"
                             : fmt::format("the drafter is left out: {}", obstacle));
        say(capacity.image_tokens < fitter_.image_grid(chosen).most_tokens,
            fmt::format("images of at most {} tokens: each must fit one batch (-ub)", capacity.image_tokens));
        say(projector_ && !settings_.vision.required,
            chosen.projector ? fmt::format("images through {}: it belongs to the model", settings_.vision.path)
                             : "images are left out, to make room for the context; --mmproj insists");
        say(!projector_fault_.empty(), "images are left out: " + projector_fault_);
        const bool caches = chosen.placement.caches_experts();
        say(caches, fmt::format("{} of experts on the host, and a cache of {:.0f}% of them on the GPU: {}",
                                format_bytes(chosen.host_weight_bytes), 100 * chosen.placement.cached_share,
                                fit_.cached_expert_share > 0 ? "as asked" : "the most that fits"));
        say(!fit_.expert_costs.empty() && chosen.placement.offloads() && !chosen.placement.mapped,
            fmt::format("the CPU may take some of a short prompt's experts{}",
                        caches && first_.has_own_kernels
                            ? ", and the card takes the shared GEMV, whose weights both can read"
                            : ""));
        say(has_experts_ && !caches && (fit_.caches_experts.value_or(false) || fit_.cached_expert_share > 0) &&
                chosen.placement.offloads(),
            maps()                         ? "no cache of experts: a GPU cannot read mapped weights"
            : asked_placement().offloads() ? "no cache of experts: -ngl and --cpu-moe place whole layers"
                                           : "no cache of experts: there is no room for one");
        say(chosen.placement.mapped,
            fmt::format("{} of weights in a temporary file in {}: the CPU multiplies them, and waits for the "
                        "disk wherever RAM does not hold them",
                        format_bytes(chosen.host_weight_bytes), Offload::mapping_folder()));
        say(chosen.placement.offloads() && !caches && (on_cards() || !maps()),
            fmt::format(
                "{} of weights on the host, which slows every token: the {} of {} layers and the mixers of {}, {}",
                format_bytes(chosen.host_weight_bytes), has_experts_ ? "experts" : "feed-forward matrices",
                chosen.placement.feed_forward_layers, chosen.placement.mixer_layers,
                asked_placement().offloads() ? "as asked" : "to make room"));
        say(devices_.size() > 1, describe_split(chosen));
        say(devices_.size() == 1 && on_cards() && !chosen.placement.offloads(),
            fmt::format("all weights on {}: they fit", first_.name));
        for (const DevicePlan& card : fitter_.budgets) {
            const uint64_t margin = Fitter::default_margin(card.device);
            const std::optional<bool> display = Fitter::has_display(card.device);
            say(margin > 0 && fit_.margins.empty(),
                fmt::format("at least {} left free: {} {} display", format_bytes(margin), card.device.name,
                            !display   ? "may drive a"
                            : *display ? "drives a"
                                       : "drives no"));
        }
        say(!can_offload() && (asked_host_layers() > 0 || (fit_.gpu_layers > 0 && fit_.gpu_layers < layers_)),
            "-ngl and --cpu-moe have no effect: the CPU is among the devices");
        say(fit_.host_expert_layers > 0 && !has_experts_, "--cpu-moe has no effect: the model has no experts");
        say(fit_.host_dense_layers > 0 && has_experts_, "--n-cpu-ffn has no effect: the model has experts");
    }

    const ModelFile& file_;
    const EngineSettings& settings_;
    const FitSettings& fit_;
    const DeviceSet& device_set_;
    std::span<Device* const> devices_;
    const std::vector<double>& speeds_;
    Fitter fitter_;
    const DeviceInfo& first_;
    int32_t layers_;
    bool has_experts_;
    int32_t wanted_;
    std::vector<DraftingChoice> draftings_;
    std::optional<ModelFile> projector_;
    std::string projector_fault_;
};

}  // namespace

uint64_t DevicePlan::bytes() const {
    uint64_t sum = 0;
    for (const MemoryUse& use : uses) sum += use.bytes;
    return sum;
}

Plan make_plan(const ModelFile& file, const EngineSettings& settings, const DeviceSet& device_set,
               std::span<Device* const> devices) {
    const std::vector<double> speeds = device_set.shares.empty() ? relative_speeds(devices) : device_set.shares;
    return Planner(file, settings, device_set, devices, speeds).plan();
}

Plan make_plan(const ModelFile& file, const EngineSettings& settings) {
    const DeviceSet device_set(settings);
    return make_plan(file, settings, device_set, Group(device_set.devices).devices());
}

}  // namespace quern
