#include "engine/plan.h"

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "base/system.h"
#include "base/units.h"
#include "device/loader.h"
#include "engine/offload.h"

namespace quern {
namespace {

constexpr int32_t least_context = 256;
/// Weights on the host slow every token, so a context of this size is not worth them.
constexpr int32_t tolerable_context = 16384;

/// The largest value up to `most` that passes, or `least - 1`.
int32_t largest_that(int32_t least, int32_t most, const auto& passes) {
    int32_t good = least - 1;
    while (good < most) {
        const int32_t middle = good + (most - good + 1) / 2;
        if (passes(middle)) {
            good = middle;
        } else {
            most = middle - 1;
        }
    }
    return good;
}

uint64_t left_of(uint64_t whole, uint64_t taken) {
    return whole - std::min(whole, taken);
}

struct Attempt : Plan {
    /// What fits, up to the context that is wanted. It is 0 if nothing does.
    int32_t reach = 0;
    uint64_t host_weight_bytes = 0;
    uint64_t host_scratch_bytes = 0;
    uint64_t state_bytes = 0;
    bool shrunk = false;
};

class Planner {
public:
    Planner(const ModelFile& file, const EngineSettings& settings, const Device& device)
        : file_(file),
          settings_(settings),
          fit_(settings.fit),
          device_(device),
          info_(device.info()),
          gpu_(info_.kind == DeviceKind::gpu),
          display_(gpu_ && drives_display(info_.bus_address)),
          draftings_(drafting_choices(file, settings.speculation)) {
        Arena unused;
        const Model model = Networks(file, {}, SpeculationSettings::none(), {}, device, unused, unused).model;
        layers_ = static_cast<int32_t>(model.layers.size());
        has_experts_ = model.choices() > 0;
        wanted_ = settings.context > 0 ? settings.context : model.trained_context;
        comfortable_ = settings.context > 0 ? wanted_ : std::min(wanted_, comfortable_context);
        // The tokenizer, the file's keys and the libraries.
        program_bytes_ = 32 * mebibyte + uint64_t{320} * model.vocabulary();
        if (!has_own_memory()) info_.free_bytes = std::min(info_.free_bytes, host_.free_bytes);
        budget_ = fit_.margin_bytes ? left_of(std::min(info_.free_bytes, fit_.limit_bytes), *fit_.margin_bytes)
                                    : std::min(left_of(info_.free_bytes, default_margin()), fit_.limit_bytes);
    }

    Plan plan() const {
        Attempt best = choose();
        if (best.reach < (settings_.context > 0 ? wanted_ : 1)) refuse(best);
        add_caches(best);
        explain(best);
        return best;
    }

private:
    bool has_own_memory() const { return gpu_ && !info_.integrated; }
    /// A desktop and its programs take more as they go.
    uint64_t default_margin() const { return !gpu_ ? 0 : (display_ ? 1024 : 256) * mebibyte; }

    /// A GPU that runs on the CPU follows the flags too, for tests.
    bool can_offload() const { return info_.kind != DeviceKind::cpu && std::string_view(info_.name) != "Reference"; }

    Placement asked_placement() const {
        if (!can_offload()) return {};
        const int32_t whole = std::max(0, layers_ - fit_.gpu_layers.value_or(layers_));
        return {std::max(whole, has_experts_ ? std::min(layers_, fit_.host_expert_layers.value_or(0)) : 0), whole};
    }

    /// Feed-forward matrices go first, since the fewest visits to the CPU then free the most.
    Placement offloading(int32_t steps) const { return {std::min(steps, layers_), std::max(0, steps - layers_)}; }

    Attempt choose() const {
        const Placement asked = asked_placement();
        Attempt best = attempt(draftings_.front(), asked, TensorType::f16);
        if (best.reach == wanted_ && !best.shrunk) return best;
        for (const DraftingChoice& drafting : draftings_) {
            best = attempt(drafting, asked, TensorType::q8_0);
            if (best.reach >= comfortable_) return best;
        }
        const bool placed = fit_.gpu_layers || (has_experts_ && fit_.host_expert_layers) || !fit_.may_offload;
        if (placed || !has_own_memory() ||
            (settings_.context == 0 && best.reach >= std::min(wanted_, tolerable_context)))
            return best;
        // Drafts gain most where a step is slow.
        const DraftingChoice& drafting =
            *std::find_if(draftings_.begin(), draftings_.end(), [](auto& own) { return !own.coarse_head; });
        const int32_t too_few = largest_that(1, 2 * layers_ - 1, [&](int32_t steps) {
            return attempt(drafting, offloading(steps), TensorType::q8_0).reach < comfortable_;
        });
        const Attempt offloaded = attempt(drafting, offloading(too_few + 1), TensorType::q8_0);
        return offloaded.reach > best.reach || best.reach == 0 ? offloaded : best;
    }

    Attempt attempt(const DraftingChoice& drafting, const Placement& placement, TensorType kv_type) const {
        Arena weights;
        Arena host_weights;
        const Networks networks(file_, drafting, settings_.speculation, placement, device_, weights, host_weights);
        Attempt result{{drafting, placement}};
        result.host_weight_bytes = host_weights.used();
        result.host_scratch_bytes =
            placement.offloads() ? 64 * mebibyte + 2 * Offload::exchange_bytes(networks.model) : 0;
        result.state_bytes = settings_.cache.checkpoints > 0 ? state_bytes(networks) : 0;
        Capacity& capacity = result.capacity = {
            .context = comfortable_,
            .slots = settings_.slots > 0 ? settings_.slots
                     : gpu_              ? 8
                                         : 4,
            .snapshots = result.state_bytes == 0 ? 0
                         : gpu_                  ? 4
                                                 : 2,
            .prompt_rows = settings_.prompt_rows > 0 ? settings_.prompt_rows : info_.preferred_prompt_rows,
            .key_type = settings_.key_type.value_or(kv_type),
            .value_type = settings_.value_type.value_or(kv_type)};
        uint64_t workspace = 0;
        const auto needs = [&] {
            const auto rows = [&](int32_t each) {
                return std::min<int32_t>(static_cast<int32_t>(std::bit_ceil(1U * capacity.slots * each)),
                                         max_generated_rows);
            };
            capacity.verified_rows = networks.speculates ? rows(1 + most_draft_tokens) : 0;
            capacity.logit_rows = std::max({settings_.logit_rows, capacity.verified_rows, rows(1)});
            Arena arena;
            const StepMemory memory = lay_out(networks, device_, capacity, arena, workspace);
            workspace = memory.workspace_bytes;
            const uint64_t pages = memory.page_bytes * capacity.pages();
            const uint64_t states = memory.state_bytes * memory.states.size();
            result.devices = {{info_,
                               budget_,
                               {{"weights", weights.used()},
                                {"kv_cache", pages},
                                {"states", states},
                                {"scratch", arena.used() - pages - states},
                                {"driver", info_.overhead_bytes}}}};
            if (!has_own_memory()) add_host_uses(result, result.devices[0]);
            return result.devices[0].bytes();
        };
        while (needs() > budget_ && shrink(capacity, placement)) {
            result.shrunk = true;
            workspace = 0;
        }
        // The host's memory is shared with everything else that runs, so a default takes only half of what is left.
        const uint64_t room = has_own_memory() ? budget_ : budget_ - left_of(budget_, needs()) / 2;
        const int32_t least = std::min(least_context, wanted_);
        const int32_t most = largest_that(least, wanted_, [&](int32_t context) {
            capacity.context = context;
            return needs() <= room;
        });
        result.reach = most < least ? 0 : most;
        capacity.context = settings_.context > 0 ? wanted_ : std::max(most, least);
        needs();
        return result;
    }

    /// Each prompt batch carries all the host's weights over the bus, so there it stays large.
    bool shrink(Capacity& capacity, const Placement& placement) const {
        int32_t* lessened = capacity.snapshots > 1                       ? &capacity.snapshots
                            : settings_.slots == 0 && capacity.slots > 1 ? &capacity.slots
                            : settings_.prompt_rows == 0 && capacity.prompt_rows > (placement.offloads() ? 2048 : 512)
                                ? &capacity.prompt_rows
                                : nullptr;
        if (lessened != nullptr) *lessened /= 2;
        return lessened != nullptr;
    }

    void add_host_uses(const Attempt& own, DevicePlan& host) const {
        if (own.placement.offloads()) host.uses.push_back({"host_weights", own.host_weight_bytes});
        host.uses.push_back({"program", program_bytes_ + own.host_scratch_bytes});
    }

    /// They take half of what is left over.
    void add_caches(Attempt& own) const {
        if (has_own_memory()) {
            DevicePlan& card = own.devices[0];
            const uint64_t size = own.state_bytes;
            const auto more = static_cast<int32_t>(
                size == 0 ? 0
                          : std::min<uint64_t>(left_of(budget_, card.bytes()) / 2 / size, 32 - own.capacity.snapshots));
            own.capacity.snapshots += more;
            std::ranges::find(card.uses, "states", &MemoryUse::name)->bytes += more * size;
            add_host_uses(own, own.devices.emplace_back(DevicePlan{host_, host_.free_bytes}));
        }
        DevicePlan& host = own.devices.back();
        if (host.bytes() > host.budget_bytes) {
            fail("the weights that {} has no room for need {} on the host, which has {} free; a smaller file would fit",
                 info_.name, format_bytes(host.bytes()), format_bytes(host.budget_bytes));
        }
        const CacheSettings& cache = settings_.cache;
        const uint64_t spare = left_of(std::min(host.budget_bytes, fit_.limit_bytes), host.bytes());
        const uint64_t asked = cache.checkpoints > 0 ? cache.host_bytes : 0;
        own.host_cache_bytes = cache.insists_on_host_bytes ? asked : std::min(asked, spare / 2);
        host.uses.push_back({"prompt_cache", std::min(own.host_cache_bytes, spare)});
        if (own.host_cache_bytes > spare)
            own.reasons.push_back(
                fmt::format("--cache-ram allows more than the {} that the host can spare", format_bytes(spare)));
    }

    [[noreturn]] void refuse(const Attempt& best) const {
        std::vector<std::string> remedies;
        if (best.reach > 0) remedies.push_back(fmt::format("-c {}", best.reach));
        const auto suffices = [&](EngineSettings changed) {
            const int32_t reach = Planner(file_, changed, device_).choose().reach;
            return reach >= (settings_.context > 0 ? wanted_ : 1);
        };
        EngineSettings changed = settings_;
        changed.key_type = changed.value_type = std::nullopt;
        if ((settings_.key_type || settings_.value_type) && suffices(changed))
            remedies.emplace_back("-ctk q8_0 -ctv q8_0");
        changed = settings_;
        changed.slots = changed.prompt_rows = 0;
        if ((settings_.slots > 0 || settings_.prompt_rows > 0) && suffices(changed))
            remedies.emplace_back("leaving out -np and -ub");
        changed = settings_;
        changed.fit = {.margin_bytes = fit_.margin_bytes, .limit_bytes = fit_.limit_bytes};
        if (has_own_memory() && suffices(changed))
            remedies.emplace_back("leaving it to Quern to keep weights on the host");
        std::string advice = remedies.empty() ? "try a smaller file" : remedies[0] + " fits";
        for (size_t i = 1; i < remedies.size(); ++i) advice += ", and so does " + remedies[i];
        fail("{} needs {} on {}, which has {} to give; {}",
             settings_.context > 0 ? fmt::format("a context of {} tokens", wanted_) : "the model",
             format_bytes(best.devices[0].bytes()), info_.name, format_bytes(budget_), advice);
    }

    void explain(Attempt& own) const {
        const Capacity& capacity = own.capacity;
        const auto say = [&](bool applies, std::string reason) {
            if (applies) own.reasons.push_back(std::move(reason));
        };
        const bool all = capacity.context == wanted_;
        say(settings_.context == 0, fmt::format("a context of {} tokens: {}", capacity.context,
                                                all                ? "the model's own"
                                                : has_own_memory() ? "the most that fits"
                                                                   : "more would crowd the host's memory"));
        const TensorType chosen = settings_.key_type ? capacity.value_type : capacity.key_type;
        say(!settings_.key_type || !settings_.value_type, chosen == TensorType::f16
                                                              ? "KV in f16: there is room"
                                                              : "KV in q8_0: f16 would take room from the context");
        say(settings_.slots == 0 || settings_.prompt_rows == 0,
            fmt::format("{} slots and batches of {}: {}", capacity.slots, capacity.prompt_rows,
                        own.shrunk ? "no more leave room for the context" : "what suits the device"));
        say(own.drafting.kind != draftings_.front().kind, "the MTP layer is left out, to make room for the context");
        say(own.placement.offloads(),
            fmt::format(
                "{} of weights on the host, which slows every token: the {} of {} layers and the mixers of {}, {}",
                format_bytes(own.host_weight_bytes), has_experts_ ? "experts" : "feed-forward matrices",
                own.placement.feed_forward_layers, own.placement.mixer_layers,
                asked_placement().offloads() ? "as asked" : "to make room"));
        say(has_own_memory() && !own.placement.offloads(), fmt::format("all weights on {}: they fit", info_.name));
        say(gpu_ && !fit_.margin_bytes, fmt::format("at least {} left free: the card drives {} display",
                                                    format_bytes(default_margin()), display_ ? "a" : "no"));
        say(fit_.host_expert_layers > 0 && !has_experts_, "--cpu-moe has no effect: the model has no experts");
    }

    const ModelFile& file_;
    const EngineSettings& settings_;
    const FitSettings& fit_;
    const Device& device_;
    DeviceInfo info_;
    DeviceInfo host_ = find_device("CPU");
    bool gpu_;
    bool display_;
    std::vector<DraftingChoice> draftings_;
    int32_t layers_ = 0;
    bool has_experts_ = false;
    int32_t wanted_ = 0;
    int32_t comfortable_ = 0;
    uint64_t program_bytes_ = 0;
    uint64_t budget_ = 0;
};

}  // namespace

uint64_t DevicePlan::bytes() const {
    uint64_t sum = 0;
    for (const MemoryUse& use : uses) sum += use.bytes;
    return sum;
}

Plan make_plan(const ModelFile& file, const EngineSettings& settings, const Device& device) {
    return Planner(file, settings, device).plan();
}

}  // namespace quern
