// A plug-in that offers the CPU as a card, with one fault of a test's choosing. It reads `<its own path>.json`:
//
//   name, bus_address   what the card reports
//   refusal             if present, opening the card fails with this text
//   timed               if true, it poses as an integrated GPU that is large enough to be timed
//   free_mib            its free memory, of 4,096 MiB
//   own_layout          if true, it says that with its best GEMV the CPU could not read its weights, as CUDA does
//   slow_gemm           the level, "best" or "plain", at which the timed GEMM pauses
//   slow_products       the products, "bf16" or "int8", with which a long prompt pauses
//   fuse                a file with a number, which each device call counts down; the one that leaves 0 fails
//   fault               if present, an operation is skipped where all that is given here holds:
//     operation           its name, such as "GateUp"
//     type                a matrix of this type has been loaded since the segment before, or it is the keys' type
//     head_size           of attention
//     prompt              whether the rows are a prompt's
//     rows                [least, most], of the batch's shape
//     int8                if true, the segment multiplies in int8
//     family              by its number: the fault is gone once that family's kernels are plain

#include <dlfcn.h>

#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "backends/cpu/backend.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "device/plugin_export.h"
#include "engine/wrapped_device.h"

namespace quern::test {
namespace {

nlohmann::json card() {
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&card), &self);
    return nlohmann::json::parse(read_file(std::string(self.dli_fname) + ".json"));
}

DeviceInfo describe_card() {
    DeviceInfo info{.description = "a mock GPU",
                    .kind = DeviceKind::gpu,
                    .integrated = card().value("timed", false),
                    .has_own_kernels = card().value("own_layout", false),
                    .total_bytes = uint64_t{1} << 32,
                    .free_bytes = card().value("free_mib", uint64_t{4096}) << 20,
                    .preferred_prompt_rows = card().value("timed", false) ? 256 : 128};
    card().at("name").get<std::string>().copy(info.name, sizeof info.name - 1);
    card().at("bus_address").get<std::string>().copy(info.bus_address, sizeof info.bus_address - 1);
    return info;
}

/// As in "[with Kind = quern::op::Embed]".
template <class Kind>
const char* signature_with() {
    return __PRETTY_FUNCTION__;
}

bool strikes(const nlohmann::json& fault, const Operation& operation, const BatchShape& shape,
             std::set<std::string> types) {
    bool matches = false;
    operation.visit([&]<class Kind>(const Kind& typed) {
        matches = std::string_view(signature_with<Kind>()).ends_with("::" + fault.value("operation", "") + "]");
        if constexpr (std::is_same_v<Kind, op::Attention>) {
            types = {std::string(type_info(typed.cache.key_type).name)};
            matches = matches && fault.value("head_size", typed.cache.head_size) == typed.cache.head_size;
        }
    });
    const bool prompt = shape.kind == RowKind::prompt;
    const auto [least, most] = fault.value("rows", std::pair(0, INT32_MAX));
    return matches && (!fault.contains("type") || types.contains(fault["type"])) &&
           fault.value("prompt", prompt) == prompt && least <= shape.rows && shape.rows <= most;
}

/// Of all that the first load runs, only the timed GEMM has a gate for 128 rows.
void slow_down(Meddling& meddling) {
    const auto is_slow = std::make_shared<bool>();
    meddling.skips = [is_slow](const Operation& operation, const BatchShape& shape) {
        *is_slow = *is_slow || strikes({{"operation", "GateUp"}, {"rows", {128, 128}}}, operation, shape, {});
        return false;
    };
    meddling.before_run = [is_slow](double /*layers*/) {
        if (*is_slow) std::this_thread::sleep_for(std::chrono::seconds(1));
        return true;
    };
}

void burn(const std::string& fuse) {
    static std::mutex burning;
    const std::lock_guard lock(burning);
    const int calls_left = std::stoi(read_file(fuse));
    if (calls_left == 0) return;
    AtomicFile shorter(fuse);
    shorter.write(std::to_string(calls_left - 1));
    shorter.commit();
    if (calls_left == 1) throw Error("the fuse burnt down");
}

std::unique_ptr<Device> open_card(int32_t /*index*/, const DeviceOptions& options) {
    // A plug-in has its own copy of the log, which must not clash with the program's.
    log::debug("opening the mock card");
    const nlohmann::json settings = card();
    if (settings.contains("refusal")) throw Error(settings["refusal"].get<std::string>());
    DeviceInfo info = describe_card();
    info.uses_host_tiles = !info.has_own_kernels || options[KernelFamily::gemv].level != KernelLevel::best;
    Meddling meddling{.describe = [info](DeviceInfo& described) { described = info; }};
    // Of the segment that is being recorded.
    const auto products = std::make_shared<std::string>();
    meddling.before_record = [products, options, slow = settings.value("slow_products", "")](const SegmentSpec& spec) {
        *products =
            spec.shape.rows < 512 ? "none" : name_of(spec.allows_lossy_products ? options.products : Products::bf16);
        return [pauses = *products == slow && spec.operation_count > 1] {
            if (pauses) std::this_thread::sleep_for(std::chrono::milliseconds(700));
        };
    };
    const nlohmann::json fault = settings.value("fault", nlohmann::json::object());
    if (!fault.contains("family") || options.kernels[fault["family"].get<size_t>()].level != KernelLevel::plain) {
        struct Loaded {
            std::set<std::string> types;
            bool recorded = false;
        };
        const auto loaded = std::make_shared<Loaded>();
        meddling.before_load = [loaded](const Matrix& matrix) {
            if (loaded->recorded) *loaded = {};
            loaded->types.emplace(type_info(matrix.type).name);
        };
        meddling.skips = [loaded, fault, products](const Operation& operation, const BatchShape& shape) {
            loaded->recorded = true;
            return strikes(fault, operation, shape, loaded->types) && (!fault.contains("int8") || *products == "int8");
        };
    }
    if (settings.contains("fuse")) meddling.before_call = [fuse = settings["fuse"].get<std::string>()] { burn(fuse); };
    if (settings.value("slow_gemm", "") == name_of(options[KernelFamily::gemm].level)) slow_down(meddling);
    return std::make_unique<WrappedDevice>(cpu_backend().open(0, {.threads = 1, .products = options.products}),
                                           meddling);
}

}  // namespace
}  // namespace quern::test

QUERN_EXPORT_BACKEND(quern::Backend{[] { return std::vector{quern::test::describe_card()}; }, quern::test::open_card})
