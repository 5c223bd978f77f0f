#include "doctor/rig.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/half.h"
#include "device/expert_cache.h"
#include "device/kv_tile.h"
#include "device/loader.h"
#include "formats/block_dispatch.h"
#include "formats/blocks.h"

namespace quern::doctor {
namespace {

/// Room for the rows of later runs.
constexpr int32_t spare_tokens = 256;

template <class Layout>
void write_random_block(std::mt19937_64& generator, float spread, uint8_t* block) {
    constexpr blocks::Shape shape = Layout::shape;
    blocks::Fields fields{};
    for (int i = 0; i < shape.values; ++i) fields.codes[i] = generator() % shape.code_levels;
    const int levels = std::max(shape.scale_levels, 1);
    for (int i = 0; i < shape.groups(); ++i) {
        fields.group_scales[i] = generator() % levels;
        fields.group_minimums[i] = generator() % levels;
    }
    const float sign = generator() % 2 == 0 ? 1 : -1;
    const float scale = sign * spread * (3 + static_cast<float>(generator() % 1000) / 300) / shape.code_levels / levels;
    fields.scale = float_to_f16(scale);
    fields.minimum = float_to_f16(scale * shape.code_levels * (shape.groups() > 1 ? 0.4F : -0.4F));
    Layout::transfer(blocks::Packer(block), fields);
}

/// Random bytes, but for scales that bring the weights near `spread`.
void write_random_table_block(std::mt19937_64& generator, float spread, TensorTypeInfo info,
                              std::span<std::byte> block) {
    using enum TensorType;
    for (std::byte& byte : block) byte = static_cast<std::byte>(generator());
    const auto put_scale = [&](float scale) {
        const uint16_t bits = float_to_f16(scale);
        if (info.type != iq1_m)
            return static_cast<void>(
                std::memcpy(&block[info.type == tq1_0 || info.type == tq2_0 ? block.size() - 2 : 0], &bits, 2));
        for (int i = 0; i < 4; ++i)
            block[49 + 2 * i] = (block[49 + 2 * i] & std::byte{15}) | static_cast<std::byte>(bits >> 4 * i << 4);
    };
    if (info.type == mxfp4) {
        block[0] = static_cast<std::byte>(124 + std::ilogb(spread) + generator() % 3);
    } else if (info.type == nvfp4) {
        for (std::byte& scale : block.first(4)) scale = static_cast<std::byte>(generator() % 32);
    } else {
        put_scale(1);
        std::vector<float> values(info.block_values);
        dequantise(info.type, block, values);
        const float size = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 1.0F) /
                                     static_cast<float>(values.size()));
        put_scale((generator() % 2 == 0 ? spread : -spread) / size *
                  (0.5F + static_cast<float>(generator() % 100) / 100));
    }
}

/// For the row that starts at `first`. A value near zero behind a large gate has that gate times the usual error.
std::vector<double> error_gains(const Table& table, size_t first) {
    std::vector<double> gains(table.width, 1);
    if (table.gates.empty()) return gains;
    const auto gates = std::span(table.gates).subspan(first, gains.size());
    const double usual = std::sqrt(std::inner_product(gates.begin(), gates.end(), gates.begin(), 0.0) / table.width);
    for (size_t i = 0; i < gains.size(); ++i) gains[i] = std::max(1.0, std::abs(gates[i]) / usual);
    return gains;
}

}  // namespace

Rig::~Rig() {
    for (const Buffer buffer : buffers_) device_.release(buffer);
}

std::vector<float> Rig::random(size_t count, float spread, float mean) {
    std::vector<float> values(count);
    for (float& value : values) {
        // The sum of four uniform numbers is near enough to normal, and far quicker.
        const uint64_t bits = generator_();
        const uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        value = bf16_to_float(float_to_bf16(mean + spread * (static_cast<float>(sum) - 131070) / 37837));
    }
    return values;
}

Address Rig::allocate(uint64_t bytes) {
    return upload(std::vector<std::byte>(bytes, std::byte{0xff}));
}

Address Rig::upload(std::span<const std::byte> bytes) {
    const Address address{buffers_.emplace_back(device_.allocate(std::max<size_t>(bytes.size(), 1))), 0};
    device_.write(address, bytes);
    return address;
}

Address Rig::filler(uint64_t bytes) {
    const Address address{buffers_.emplace_back(device_.allocate(bytes)), 0};
    std::vector<uint8_t> pattern(std::min<uint64_t>(bytes, 1 << 16));
    for (uint8_t& byte : pattern) byte = 0x20 | (generator_() & 0x8f);
    device_.write(address, std::as_bytes(std::span(pattern)));
    for (uint64_t done = pattern.size(); done < bytes; done *= 2)
        device_.copy(address + done, address, std::min(done, bytes - done));
    return address;
}

Matrix Rig::matrix(TensorType type, int32_t rows, int32_t columns) {
    const float spread = 1 / std::sqrt(static_cast<float>(columns));
    const TensorTypeInfo info = type_info(type);
    std::vector<std::byte> stored(rows * stored_bytes(type, columns));
    if (info.block_values == 1) {
        quantise(type, random(size_t{1} * rows * columns, spread), stored);
    } else if (is_table_type(type)) {
        for (size_t offset = 0; offset < stored.size(); offset += info.block_bytes) {
            write_random_table_block(generator_, spread, info, std::span(stored).subspan(offset, info.block_bytes));
        }
    } else {
        blocks::with_layout(type, [&]<class Layout>(Layout) {
            for (size_t offset = 0; offset < stored.size(); offset += info.block_bytes) {
                write_random_block<Layout>(generator_, spread, reinterpret_cast<uint8_t*>(&stored[offset]));
            }
        });
    }
    return loaded({.type = type, .rows = rows, .columns = columns, .scale = 5 * spread}, stored);
}

Matrix Rig::loaded(Matrix matrix, std::span<const std::byte> stored) {
    matrix.on_host = keeps_on_host;
    const uint64_t bytes = device_.matrix_bytes(matrix);
    matrix.data = keeps_on_host || keeps_for_cache
                      ? Address{buffers_.emplace_back(device_.allocate_shared(bytes).buffer)}
                      : allocate(bytes);
    device_.load_matrix(matrix, stored);
    return matrix;
}

void Rig::cache_experts(std::span<op::Experts* const> layers, int32_t slots_per_layer) {
    Arena measured;
    lay_out_expert_cache(device_, layers, slots_per_layer, measured);
    Arena arena = measured.allocated([&](uint64_t bytes) { return allocate(bytes).buffer; });
    lay_out_expert_cache(device_, layers, slots_per_layer, arena);
    fill_expert_cache(device_, layers);
}

void Rig::lay_out_rows() {
    rows_.clear();
    for (size_t index = 0; index < spans_.size(); ++index) {
        spans_[index].first_row = rows();
        for (int32_t token = spans_[index].past; token < spans_[index].past + spans_[index].rows; ++token) {
            rows_.push_back({0, static_cast<int32_t>(index), {token, token, token}});
        }
    }
}

void Rig::set_batch(RowKind kind, const std::vector<SpanCase>& spans, int32_t padding, std::vector<int32_t> outputs) {
    const auto count = static_cast<int32_t>(spans.size());
    for (const SpanCase& span : spans) {
        spans_.push_back({0, span.rows, span.past, count - 1 - static_cast<int32_t>(spans_.size())});
        pages_per_slot_ = std::max(pages_per_slot_, ceil_div(span.past + span.rows + spare_tokens, page_tokens));
    }
    lay_out_rows();
    outputs_ = std::move(outputs);
    const int32_t extra = std::min(padding, 1);
    shape_ = {kind, rows() + padding, count + extra,
              outputs_.empty() ? 0 : static_cast<int32_t>(outputs_.size()) + extra};

    page_tables_.assign(size_t{1} * count * pages_per_slot_, -1);
    std::vector<int32_t*> entries;
    for (const BatchSpan& span : spans_) {
        for (int32_t i = 0; i < ceil_div(span.past + span.rows + spare_tokens, page_tokens); ++i) {
            entries.push_back(&page_tables_[span.slot * pages_per_slot_ + i]);
        }
    }
    std::shuffle(entries.begin(), entries.end(), std::mt19937(2));
    for (int32_t* entry : entries) *entry = pages_++;
}

void Rig::continue_batch(const std::vector<int32_t>& rows) {
    for (size_t i = 0; i < spans_.size(); ++i) spans_[i].past += std::exchange(spans_[i].rows, rows[i]);
    lay_out_rows();
    shape_.rows = this->rows();
}

void Rig::fill_cache(KvCache& cache) {
    std::vector<std::byte> pages(cache.page_bytes() * pages_, std::byte{0xff});
    for (const BatchSpan& span : spans_) {
        for (int32_t token = 0; token < span.past; ++token) {
            const int32_t page = page_tables_[span.slot * pages_per_slot_ + token / page_tokens];
            for (int32_t head = 0; head < cache.heads; ++head) {
                std::byte* keys = &pages[page * cache.page_bytes() + size_t{1} * head * cache.head_bytes()];
                const std::vector<float> values = random(size_t{2} * cache.head_size);
                store_kv_row(cache.key_type, cache.head_size, keys, token % page_tokens, values.data());
                store_kv_row(cache.value_type, cache.head_size, keys + cache.key_tile_bytes(), token % page_tokens,
                             &values[cache.head_size]);
            }
        }
    }
    cache.pages = upload(pages);
}

Address Rig::plain(int32_t width, const std::vector<float>& values) {
    const Address address = allocate(sizeof(float) * shape_.rows * width);
    device_.write(address, std::as_bytes(std::span(values)));
    return address;
}

Activations Rig::activations(ActivationRole role, int32_t width) {
    return {allocate(device_.activation_bytes(shape_, role, width)), width};
}

Activations Rig::packed(ActivationRole role, int32_t width, const std::vector<float>& values) {
    const Activations result = activations(role, width);
    add(op::Pack{plain(width, values), role, result});
    return result;
}

void Rig::watch(std::string name, Address plain, int32_t width, int32_t rows) {
    watches_.push_back({std::move(name), plain, width, rows});
}

void Rig::watch(std::string name, ActivationRole role, const Activations& activations) {
    const Address unpacked = plain(activations.width);
    add(op::Unpack{activations, role, unpacked});
    watch(std::move(name), unpacked, activations.width, rows());
}

void Rig::watch(std::string name, const op::GateUp& gate_up) {
    watch(std::move(name), ActivationRole::input, gate_up.output);
    if (&device_ != &reference_device() || !is_gated(gate_up.activation)) return;
    const op::Project gates{
        gate_up.input, {gate_up.gate.matrix}, 1, activations(ActivationRole::output, gate_up.output.width)};
    watches_.back().gates = plain(gates.output.width);
    add(gates);
    add(op::Unpack{gates.output, ActivationRole::output, watches_.back().gates});
}

Segment Rig::record() {
    const BatchCounts counts{rows(), static_cast<int32_t>(spans_.size()), static_cast<int32_t>(outputs_.size())};
    SegmentSpec spec{.shape = shape_,
                     .tables = {upload(std::vector{counts}), upload(spans_), upload(rows_), upload(outputs_),
                                upload(page_tables_), pages_per_slot_},
                     .operations = operations_.data(),
                     .operation_count = static_cast<uint32_t>(operations_.size())};
    spec.workspace = allocate(device_.workspace_bytes(spec));
    const Segment segment = device_.record(spec);
    operations_.clear();
    return segment;
}

double Rig::time() {
    const Segment segment = record();
    const double seconds = seconds_for(device_, [&] { device_.run(segment); });
    device_.discard(segment);
    return seconds;
}

void Rig::run() {
    const Segment segment = record();
    device_.run(segment);
    for (const Watch& watch : watches_) {
        const size_t count = size_t{1} * watch.width * watch.rows;
        results.push_back({watch.name, watch.width, download<float>(watch.plain, count)});
        if (watch.gates) results.back().gates = download<float>(watch.gates, count);
    }
    device_.discard(segment);
    watches_.clear();
}

double after_roundings(int count) {
    return 0x1p-7 * std::sqrt(count / 3.0);
}

std::vector<Table> results_on(Device& device, const Scenario& scenario) {
    Rig rig(device);
    scenario(rig);
    return std::move(rig.results);
}

Device& reference_device() {
    static const auto device = open_device("Reference", {});
    return *device;
}

double seconds_for(Device& device, const std::function<void()>& start) {
    const auto timed = [&](int32_t count) {
        device.wait(device.fence());
        const auto before = std::chrono::steady_clock::now();
        for (int32_t i = 0; i < count; ++i) start();
        device.wait(device.fence());
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - before).count() / count;
    };
    start();
    constexpr double window_seconds = 0.05;
    using namespace std::chrono_literals;
    thread_local std::chrono::steady_clock::time_point last_timed;
    const auto begun = std::chrono::steady_clock::now();
    // A card that idled while its driver compiled runs at a fifth of its clock for about a quarter of a second. One
    // that has just been timed needs only a few windows.
    const bool is_warm = begun - last_timed < 200ms;
    const auto least_time = device.info().kind != DeviceKind::gpu ? 0ms : is_warm ? 200ms : 600ms;
    double best = timed(1);
    for (int32_t windows = 0; windows < 2 || std::chrono::steady_clock::now() - begun < least_time; ++windows)
        best = std::min(best, timed(static_cast<int32_t>(std::clamp(window_seconds / best, 1.0, 500.0))));
    last_timed = std::chrono::steady_clock::now();
    return best;
}

std::string first_difference(Device& device, const Check& check) {
    const double tolerance = check.tolerance;
    const std::vector<Table> expected = results_on(reference_device(), check.scenario);
    const std::vector<Table> actual = results_on(device, check.scenario);
    if (expected.empty()) return "the scenario has no results";
    for (size_t index = 0; index < expected.size(); ++index) {
        const size_t width = expected[index].width;
        if (expected[index].values.empty()) return fmt::format("{} has no rows", expected[index].name);
        for (size_t first = 0; first < expected[index].values.size(); first += width) {
            const float* right = &expected[index].values[first];
            const float* found = &actual[index].values[first];
            double squares = 0;
            double squared_errors = 0;
            for (size_t i = 0; i < width; ++i) {
                squares += double{right[i]} * right[i];
                squared_errors += (double{found[i]} - right[i]) * (double{found[i]} - right[i]);
            }
            // An infinite size would allow any error.
            if (!std::isfinite(squares))
                return fmt::format("{}, row {} is not finite in the reference", expected[index].name, first / width);
            if (!(squared_errors <= tolerance * tolerance * squares)) {
                return fmt::format("{}, row {} is off by {:.3g} of its size, where {:.3g} is allowed",
                                   expected[index].name, first / width, std::sqrt(squared_errors / squares), tolerance);
            }
            const double share = std::sqrt(squares / static_cast<double>(width));
            const std::vector<double> gains = error_gains(expected[index], first);
            for (size_t i = 0; i < width; ++i) {
                if (std::abs(found[i] - right[i]) <= tolerance * 6 * (gains[i] * share + std::abs(right[i]))) continue;
                return fmt::format("{}, row {}, column {} is {}, not {}", expected[index].name, first / width, i,
                                   found[i], right[i]);
            }
        }
    }
    return {};
}

}  // namespace quern::doctor
