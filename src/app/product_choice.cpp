#include "app/product_choice.h"

#include <cmath>
#include <tuple>

#include "base/fail.h"
#include "base/log.h"
#include "bench/product_comparison.h"
#include "device/loader.h"
#include "doctor/int8_verdict.h"
#include "doctor/verdict_file.h"
#include "engine/cache/identity.h"
#include "engine/planning/plan_comparison.h"

namespace quern {
namespace {

/// llama.cpp's own arithmetic costs 0.0026 to 0.0044.
constexpr double most_int8_divergence = 0.003;
/// Below this, the gain may be noise, and is not worth any loss.
constexpr double least_int8_speed = 1.05;
/// Where the context is simply whatever is left, a little of it may go.
constexpr double least_int8_context_share = 0.97;

EngineSettings with_int8_products(EngineSettings engine) {
    for (auto& [name, options] : engine.split.options) options.products = Products::int8;
    return engine;
}

void require_right_kernels(const EngineSettings& engine, const doctor::Patience& patience) {
    for (const auto& [name, options] : engine.split.options)
        doctor::require_right_int8_kernels(find_device(name), options, patience);
}

/// The rounded weights take workspace, which must not cost what fitted without them. Nobody has asked for int8, so it
/// may not even change a choice of the plan, but for what gets the memory that is left over.
bool leaves_as_much_room(const Plan& before, const ModelFile& file, const EngineSettings& in_int8) {
    const auto choices = [](const Plan& plan) {
        return std::tuple(plan.drafting.name(), plan.capacity.key_type, plan.capacity.slots, plan.capacity.prompt_rows);
    };
    const auto least_context = static_cast<int32_t>(std::ceil(least_int8_context_share * before.capacity.context));
    try {
        const Plan after = make_plan(file, in_int8);
        return keeps_essentials(after, before, least_context) && choices(after) == choices(before);
    } catch (const Error&) {
        return false;
    }
}

Json compare_and_report(const ModelFile& file, const EngineSettings& in_int8, const Plan& plan) {
    log::info("comparing int8 with 16-bit products, once for this model, driver and build");
    const bench::ProductComparison found = bench::compare_products(file, in_int8, plan);
    const bool takes_int8 = found.speed >= least_int8_speed && found.divergence <= most_int8_divergence;
    log::info(
        "prompts are read with {} products: over {} tokens, int8 was {:.2f} times as fast and had a mean KL of "
        "{:.4f}, where {} and {} are the limits",
        takes_int8 ? "int8" : "16-bit", found.tokens, found.speed, found.divergence, least_int8_speed,
        most_int8_divergence);
    return {{"int8", takes_int8}, {"speed", found.speed}, {"divergence", found.divergence}};
}

bool int8_pays(const EngineSettings& engine, const ModelFile& file, const doctor::Patience& patience) {
    const EngineSettings in_int8 = with_int8_products(engine);
    const Plan plan = make_plan(file, engine);
    const int32_t rows = bench::compared_rows(plan.capacity);
    if (rows == 0) return false;
    if (plan.placement.offloads()) {
        log::info("prompts are read with 16-bit products, since weights on the host would gain nothing from int8");
        return false;
    }
    const auto& [first_gpu, options] = *engine.split.options.begin();
    const std::string key = fmt::format("{} on {} with {} kernels, in batches of {}", file_identity(file).hex(),
                                        engine.device, name_of(options[KernelFamily::gemm].level), rows);
    const Json::json_pointer place = Json::json_pointer("/products") / key;
    const Json kept = doctor::VerdictFile(find_device(first_gpu)).contents;
    const bool is_decided = kept.contains(place / "int8");
    if (is_decided && kept[place / "int8"] != true) {
        log::info("prompts are read with 16-bit products, as this model's first load chose");
        return false;
    }
    if (!leaves_as_much_room(plan, file, in_int8)) {
        log::info("prompts are read with 16-bit products, since int8 would take memory that these settings need");
        return false;
    }
    require_right_kernels(engine, patience);
    if (is_decided) {
        log::info("prompts are read with int8 products, as this model's first load chose");
        return true;
    }
    const Json verdict = compare_and_report(file, in_int8, plan);
    // Another process may have saved the file meanwhile.
    doctor::VerdictFile latest(find_device(first_gpu));
    if (!latest.contents["products"].is_object()) latest.contents["products"] = Json::object();
    latest.contents[place] = verdict;
    latest.save();
    return verdict["int8"];
}

}  // namespace

void choose_products(EngineSettings& engine, const ModelFile& file, const doctor::Patience& patience) {
    if (engine.device_options.products == Products::int8) require_right_kernels(engine, patience);
    if (engine.device_options.products != Products::automatic || engine.split.options.empty()) return;
    try {
        if (int8_pays(engine, file, patience)) engine = with_int8_products(engine);
    } catch (const Error& error) {
        log::warning("prompts are read with 16-bit products, since int8 could not be tried: {}", error.what());
    }
}

}  // namespace quern
