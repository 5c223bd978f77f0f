#include "app/device_choice.h"

#include <algorithm>
#include <map>
#include <optional>

#include "app/cpu_assist_choice.h"
#include "app/expert_cache_choice.h"
#include "app/product_choice.h"
#include "app/settings.h"
#include "base/fail.h"
#include "base/log.h"
#include "device/group/cluster.h"
#include "device/loader.h"
#include "doctor/hardware.h"
#include "doctor/model_verdict.h"
#include "doctor/speed_trials.h"
#include "doctor/verdict.h"
#include "doctor/verdict_file.h"
#include "engine/cache/disk_store.h"
#include "engine/planning/planned_operations.h"

namespace quern {
namespace {

bool holds_everything(const EngineSettings& engine, const ModelFile& file) {
    try {
        const Plan plan = make_plan(file, engine);
        const int64_t trained = file.metadata().integer(fmt::format("{}.context_length", file.architecture()));
        return !plan.placement.offloads() && plan.capacity.context >= (engine.context > 0 ? engine.context : trained) &&
               plan.drafting.name() == drafting_choices(file, engine.speculation).front().name() &&
               plan.projector.has_value() != engine.vision.path.empty();
    } catch (const Error&) {
        return false;
    }
}

enum class Room { too_little, with_offloading, enough };

Room room_on(const DeviceInfo& device, EngineSettings engine, const ModelFile& file) {
    engine.device = device.name;
    try {
        const Placement placement = make_plan(file, engine).placement;
        return placement.mapped ? Room::too_little : placement.offloads() ? Room::with_offloading : Room::enough;
    } catch (const Error&) {
        return Room::too_little;
    }
}

std::string_view device_name(const DeviceInfo& device) {
    return device.name;
}

/// The ranks on one machine take its cards in turn.
DeviceInfo device_of_rank(std::string_view name) {
    std::vector<DeviceInfo> cards = name.empty() ? distinct_cards(list_devices().devices) : std::vector<DeviceInfo>{};
    std::ranges::sort(cards, {}, device_name);
    return cards.empty() ? find_device(name) : cards[cluster::local_rank() % cards.size()];
}

struct UnusableDevice {
    DeviceInfo device;
    std::string reason;
};

/// The GPUs that remain to choose from, best first, under every back end that offers them.
class Candidates {
public:
    Candidates() : list_(list_devices()) {
        std::ranges::copy_if(list_.devices, std::back_inserter(gpus_),
                             [](const DeviceInfo& device) { return device.kind == DeviceKind::gpu; });
    }

    /// Empty if there is no GPU.
    std::string choose(const EngineSettings& engine, const ModelFile& file) {
        put_the_faster_backend_first(engine, file);
        while (const std::optional<UnusableDevice> unusable = first_that_cannot_be_opened()) pass_over(*unusable);
        std::vector<DeviceInfo> cards = preferred();
        const SplitSettings& split = engine.split;
        const bool asked = split.mode != SplitSettings::Mode::automatic || !split.shares.empty() || split.main_index ||
                           !split.main_name.empty();
        // Flags count the cards in the order of their numbers.
        if (asked || engine.fit.margins.size() > 1) std::ranges::sort(cards, {}, device_name);
        EngineSettings tried = engine;
        for (size_t i = 0; i < std::min<size_t>(cards.size(), max_devices); ++i) {
            if (i > 0 && !asked && holds_everything(tried, file)) break;
            tried.device += fmt::format("{}{}", i > 0 ? "," : "", cards[i].name);
        }
        return tried.device;
    }

    /// Checks and times the other back end for a lone card. False if there is none, or that has been done.
    bool try_rival(const doctor::Patience& patience) {
        const DeviceInfo* other = rival();
        if (other == nullptr || patience.for_step.count() == 0 || std::exchange(tried_rival_, true) ||
            doctor::was_tried(*other))
            return false;
        const std::optional<doctor::Verdict> usual = doctor::kept_verdict(gpus_.front());
        if (!usual || usual->families[0].rate == 0) return false;
        log::info("timing {} against {} on this card, once for this driver and build", other->name, gpus_.front().name);
        const doctor::Verdict its = doctor::judge(*other, patience, doctor::Role::rival);
        const auto failed = std::ranges::find_if(its.families, &doctor::FamilyVerdict::unusable);
        if (failed != its.families.end()) log::info("{} cannot be used: {}", other->name, failed->fault);
        return true;
    }

    /// An Error if no GPU is left: the CPU would be a surprise, and tens of times slower.
    void pass_over(const UnusableDevice& unusable) {
        std::erase_if(gpus_, [&](const DeviceInfo& gpu) { return device_name(gpu) == unusable.device.name; });
        if (gpus_.empty()) refuse(unusable);
        const DeviceInfo* next = other_view_of(unusable.device);
        log::warning("{}. Going on {}", unusable.reason,
                     next != nullptr ? fmt::format("with {} in its place", next->name) : "without that card");
    }

    [[noreturn]] void refuse(const UnusableDevice& unusable) const {
        const DeviceInfo* next = other_view_of(unusable.device);
        fail("{}. Choose another device with -dev, such as {}", unusable.reason, next != nullptr ? next->name : "CPU");
    }

    void warn_of_idle_hardware() const {
        for (const DeviceInfo& card : preferred()) {
            if (const MissingBackend* failed = doctor::failed_backend_for(card, list_))
                log::warning("{} cannot start: {}. Going on with {} in its place", failed->name, failed->reason,
                             card.name);
        }
        if (!distinct_cards(gpus_).empty()) return;
        for (const doctor::UnusedGpu& gpu : doctor::unused_gpus(list_))
            log::warning("the {} GPU at {} is unused: {}", gpu.vendor, gpu.bus_address, gpu.fix);
    }

private:
    /// Only a lone card has one: several cards exchange their results fastest under one back end.
    const DeviceInfo* rival() const {
        if (preferred().size() != 1) return nullptr;
        const DeviceInfo& card = gpus_.front();
        const auto found = std::find_if(gpus_.begin() + 1, gpus_.end(), [&](const DeviceInfo& gpu) {
            // Vulkan drivers for Windows may give no address.
            const bool have_addresses = gpu.bus_address[0] != 0 && card.bus_address[0] != 0;
            return may_be_one_card(gpu, card) &&
                   (have_addresses || std::string_view(gpu.description) == card.description);
        });
        return found != gpus_.end() ? &*found : nullptr;
    }

    /// By the verdicts that are kept, unless the faster has less room for this model.
    void put_the_faster_backend_first(const EngineSettings& engine, const ModelFile& file) {
        const DeviceInfo* other = rival();
        if (other == nullptr) return;
        const std::optional<doctor::Verdict> usual = doctor::kept_verdict(gpus_.front());
        const std::optional<doctor::Verdict> its = doctor::kept_verdict(*other);
        const double speedup = usual && its ? doctor::speedup(*its, *usual).value_or(0) : 0;
        if (speedup < doctor::least_speedup || room_on(*other, engine, file) < room_on(gpus_.front(), engine, file))
            return;
        log::info("{} was {:.1f} times as fast as {} on this card, and takes its place", other->name, speedup,
                  gpus_.front().name);
        std::swap(gpus_.front(), gpus_[other - gpus_.data()]);
    }

    /// The discrete cards, or without any the best integrated GPU.
    std::vector<DeviceInfo> preferred() const {
        std::vector<DeviceInfo> cards = distinct_cards(gpus_);
        if (cards.empty() && !gpus_.empty()) cards.push_back(gpus_.front());
        return cards;
    }

    std::optional<UnusableDevice> first_that_cannot_be_opened() const {
        for (const DeviceInfo& card : preferred()) {
            try {
                open_device(card.name, {});
            } catch (const Error& error) {
                return UnusableDevice{card, fmt::format("{} cannot be opened: {}", card.name, error.what())};
            }
        }
        return std::nullopt;
    }

    const DeviceInfo* other_view_of(const DeviceInfo& device) const {
        const auto found = std::ranges::find_if(gpus_, [&](const DeviceInfo& gpu) {
            return device_name(gpu) != device.name && may_be_one_card(gpu, device);
        });
        return found != gpus_.end() ? &*found : nullptr;
    }

    DeviceList list_;
    std::vector<DeviceInfo> gpus_;
    bool tried_rival_ = false;
};

bool have_same_kernels(const DeviceOptions& first, const DeviceOptions& second) {
    return std::ranges::equal(first.kernels, second.kernels, [](const KernelChoice& a, const KernelChoice& b) {
        return a.level == b.level && a.tile_shape == b.tile_shape;
    });
}

/// Tries the model's own operations on `gpus`, whose keys are their places in the plan.
std::optional<UnusableDevice> check_model(EngineSettings& engine, const ModelFile& file,
                                          const std::map<int32_t, DeviceInfo>& gpus, const doctor::Patience& patience) {
    // Other kernels take other room, so the plan and its KV type may change with them.
    for (bool changed = !gpus.empty(); std::exchange(changed, false);) {
        std::map<int32_t, std::vector<Operation>> operations;
        int32_t prompt_rows = 0;
        {
            const DeviceSet device_set(engine);
            const Group group(device_set.devices);
            const Plan plan = make_plan(file, engine, device_set, group.devices());
            for (const auto& [index, device] : gpus)
                operations[index] = planned_operations(file, engine, plan, index, *group.devices()[index]);
            // An image's patches are one batch, however many.
            prompt_rows = plan.projector ? INT32_MAX : plan.capacity.prompt_rows;
        }
        for (const auto& [index, device] : gpus) {
            DeviceOptions& options = engine.split.options.at(device.name);
            try {
                const DeviceOptions fit =
                    doctor::options_for_model(device, options, operations[index], prompt_rows, patience);
                if (!have_same_kernels(std::exchange(options, fit), fit)) changed = true;
            } catch (const Error& error) {
                return UnusableDevice{device, error.what()};
            }
        }
    }
    return std::nullopt;
}

/// Gives `engine` the kernels for each of its GPUs, and stops at one that cannot run the model.
std::optional<UnusableDevice> check_devices(EngineSettings& engine, const ModelFile& file,
                                            const doctor::Patience& patience) {
    DeviceSet device_set(engine);
    if (cluster::size() > 1) {
        // The other ranks see to their own.
        device_set.devices.resize(1);
        device_set.devices[0].name = device_of_rank(device_set.devices[0].name).name;
        if (engine.device.empty()) engine.device = device_set.devices[0].name + std::string(cluster::size(), ',');
    }
    bool planned = false;
    std::map<int32_t, DeviceInfo> gpus;
    for (int32_t index = 0; index < std::ssize(device_set.devices); ++index) {
        const DeviceInfo device = find_device(device_set.devices[index].name);
        if (device.kind != DeviceKind::gpu || patience.for_step.count() == 0) continue;
        gpus[index] = device;
        if (engine.split.options.contains(device.name)) continue;
        // A refusal should not wait for the check.
        if (!doctor::kept_verdict(device) && !std::exchange(planned, true)) make_plan(file, engine);
        try {
            engine.split.options[device.name] = doctor::checked_options(device, engine.device_options, patience);
        } catch (const Error& error) {
            return UnusableDevice{device, error.what()};
        }
    }
    return check_model(engine, file, gpus, patience);
}

/// Whether the model passes its check with these settings, and without giving up any of their kernels.
bool passes_as_it_is(const EngineSettings& engine, const ModelFile& file, const doctor::Patience& patience) {
    EngineSettings checked = engine;
    return !check_devices(checked, file, patience) && std::ranges::all_of(engine.split.options, [&](const auto& named) {
        return have_same_kernels(named.second, checked.split.options.at(named.first));
    });
}

bool leaves_the_choice(const EngineSettings& engine) {
    return engine.device.empty() && cluster::size() == 1;
}

}  // namespace

std::string choose_devices(const EngineSettings& engine, const ModelFile& file) {
    return leaves_the_choice(engine) ? Candidates().choose(engine, file) : engine.device;
}

EngineSettings on_checked_devices(const EngineSettings& engine, const ModelFile& file, std::chrono::seconds for_step) {
    const doctor::Patience patience{for_step, file.stop_token()};
    EngineSettings checked = engine;
    if (leaves_the_choice(engine)) {
        Candidates candidates;
        candidates.warn_of_idle_hardware();
        std::optional<UnusableDevice> unusable;
        do {
            checked = engine;
            checked.device = candidates.choose(engine, file);
            unusable = check_devices(checked, file, patience);
            if (unusable) candidates.pass_over(*unusable);
        } while (unusable || candidates.try_rival(patience));
    } else if (const auto unusable = check_devices(checked, file, patience)) {
        Candidates().refuse(*unusable);
    }
    // The other ranks check their own devices, and know nothing of a choice that is made here.
    if (cluster::size() == 1) {
        const auto passes_check = [&](const EngineSettings& trial) { return passes_as_it_is(trial, file, patience); };
        choose_cpu_assist(checked, file, passes_check);
        choose_expert_cache(checked, file, passes_check);
        choose_products(checked, file, patience);
    }
    if (!engine.cache.disk_folder.empty() && engine.cache.disk_bytes > 0)
        drop_suspect_entries(engine.cache.disk_folder, doctor::faulty_kernels());
    return checked;
}

void serve_first_rank() {
    group::work(*cluster::mailbox(), cluster::rank(), [](std::string_view name, const DeviceOptions& options) {
        const DeviceInfo device = device_of_rank(name);
        const doctor::Patience patience{std::chrono::seconds(ModelSettings{}.device_check_seconds)};
        return open_device(
            device.name, device.kind == DeviceKind::gpu ? doctor::checked_options(device, options, patience) : options);
    });
}

}  // namespace quern
