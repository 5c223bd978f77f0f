#include "bench/report.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.h"
#include "base/system.h"
#include "base/units.h"
#include "device/backend_name.h"
#include "engine/planning/plan.h"

namespace quern::bench {
namespace {

/// llama-bench's fields, where Quern has their like, and then its own.
Json fields_of(const Result& result) {
    std::vector<double> speeds;
    std::vector<int64_t> nanoseconds;
    for (const double seconds : result.measurement.seconds) {
        speeds.push_back(static_cast<double>(result.test.tokens()) / seconds);
        nanoseconds.push_back(std::llround(seconds * 1e9));
    }
    const Spread time(result.measurement.seconds);
    const Spread speed(speeds);
    const DeviceInfo& device = result.engine.device;
    const auto checked = result.settings.split.options.find(device.name);
    const DeviceOptions& options =
        checked == result.settings.split.options.end() ? result.settings.device_options : checked->second;
    const bool gpu = device.kind == DeviceKind::gpu;
    return {{"build_commit", "quern"},
            {"cpu_info", gpu ? "" : device.description},
            {"gpu_info", gpu ? device.description : ""},
            {"backends", backend_name(device.name)},
            {"model_filename", result.model_path},
            {"model_type", result.model_type},
            {"model_size", result.engine.weight_bytes},
            {"model_n_params", result.engine.parameters},
            {"n_batch", result.engine.prompt_rows},
            {"n_ubatch", result.engine.prompt_rows},
            {"n_threads", options.threads > 0 ? options.threads : physical_cores()},
            {"type_k", type_info(*result.settings.key_type).name},
            {"type_v", type_info(*result.settings.value_type).name},
            {"n_gpu_layers", gpu ? result.settings.fit.gpu_layers.value_or(-1) : 0},
            {"n_cpu_moe", result.engine.host_layers},
            {"flash_attn", 1},
            {"devices", result.engine.devices},
            {"split_mode", result.engine.by_tensor ? "tensor" : "layer"},
            {"n_prompt", result.test.prompt},
            {"n_gen", result.test.generated},
            {"n_depth", result.test.depth},
            {"test_time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
            {"avg_ns", std::llround(time.mean * 1e9)},
            {"stddev_ns", std::llround(time.deviation * 1e9)},
            {"avg_ts", speed.mean},
            {"stddev_ts", speed.deviation},
            {"kernels", name_of(options.lowest_level())},
            {"products", name_of(options.products)},
            {"spec_type", result.engine.speculation},
            {"n_steps", result.measurement.steps},
            {"draft_n", result.measurement.drafted_tokens},
            {"draft_n_accepted", result.measurement.accepted_drafts},
            {"n_streams", result.test.streams},
            {"n_rows", result.test.rows},
            {"load_seconds", result.engine.load_seconds},
            {"kv_copy", result.engine.plan && result.engine.plan->capacity.copies_kv},
            {"samples_ns", nanoseconds},
            {"samples_ts", speeds}};
}

std::string csv_cell(const Json& value) {
    const std::string text = value.is_string() ? value.get<std::string>() : dump(value);
    // A spreadsheet would run a file's name that starts like a formula.
    std::string cell = value.is_string() && text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
    for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
    return cell + '"';
}

std::string markdown_line(const Result& result, const Json& fields) {
    const auto text = [&](const char* key) { return fields[key].get<std::string>(); };
    return fmt::format(
        "| {:<22} | {:>9} | {:>7.2f} B | {:<7} | {:>7} | {:>8} | {:>9} | {:<13} | {:>22} | {:>9.2f} ± {:<7.2f} |\n",
        result.model_type, format_bytes(result.engine.weight_bytes),
        static_cast<double>(result.engine.parameters) / 1e9, text("backends"), fields["n_threads"].get<int>(),
        result.engine.prompt_rows, text("type_k") + "/" + text("type_v"),
        text("kernels") + (text("products") == "bf16" ? "" : " " + text("products")), result.test.name(),
        fields["avg_ts"].get<double>(), fields["stddev_ts"].get<double>());
}

}  // namespace

Spread::Spread(const std::vector<double>& samples) {
    const auto count = static_cast<double>(samples.size());
    mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
    for (const double sample : samples) deviation += (sample - mean) * (sample - mean);
    deviation = count > 1 ? std::sqrt(deviation / (count - 1)) : 0;
}

std::string csv_line(const Json& fields, bool names) {
    std::string line;
    for (const auto& field : fields.items()) {
        if (!field.value().is_array()) line += (names ? field.key() : csv_cell(field.value())) + ',';
    }
    line.back() = '\n';
    return line;
}

void Report::add(const Result& result) {
    const Json fields = fields_of(result);
    std::string text;
    if (format_ == "md") {
        if (empty_) {
            text =
                "| model                  |      size |    params | backend | threads | n_ubatch |  type_k/v | kernels "
                "      |"
                "                   test |                 t/s |\n"
                "| ---------------------- | --------: | --------: | ------- | ------: | -------: | --------: | "
                "------------- |"
                " ---------------------: | ------------------: |\n";
        }
        text += markdown_line(result, fields);
    } else if (format_ == "csv") {
        text = (empty_ ? csv_line(fields, true) : "") + csv_line(fields, false);
    } else if (format_ == "json") {
        text = (empty_ ? "[\n" : ",\n") + dump(fields, 2);
    } else {
        text = dump(fields) + '\n';
    }
    fmt::print(stream_, "{}", text);
    std::fflush(stream_);
    empty_ = false;
}

void Report::finish() {
    if (format_ == "json") fmt::print(stream_, "{}\n]\n", empty_ ? "[" : "");
}

std::string trace_table(const Result& result) {
    std::vector<KernelTrace> kernels = result.measurement.kernels;
    std::sort(kernels.begin(), kernels.end(), [](const auto& a, const auto& b) { return a.seconds > b.seconds; });
    const double whole = result.measurement.traced_seconds;
    std::string table = fmt::format("\n{:<20}{:>9}{:>10}{:>10}{:>8}  rate, in {}\n", "kernel", "launches", "ms",
                                    "µs each", "share", result.test.name());
    double counted = 0;
    for (const KernelTrace& kernel : kernels) {
        counted += kernel.seconds;
        std::string rate;
        if (kernel.bytes > 0) rate += fmt::format("  {:.1f} GB/s", kernel.bytes / kernel.seconds / 1e9);
        if (kernel.flops > 0) rate += fmt::format("  {:.2f} TFLOP/s", kernel.flops / kernel.seconds / 1e12);
        table += fmt::format("{:<20}{:>9}{:>10.2f}{:>10.1f}{:>7.1f}%{}\n", kernel.name, kernel.launches,
                             kernel.seconds * 1e3, kernel.seconds * 1e6 / static_cast<double>(kernel.launches),
                             100 * kernel.seconds / whole, rate);
    }
    return table + fmt::format("{:<29}{:>10.2f}{:>17.1f}%\n\n", "all kernels", counted * 1e3, 100 * counted / whole);
}

}  // namespace quern::bench
