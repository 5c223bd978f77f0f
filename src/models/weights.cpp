#include "models/weights.h"

#include <cmath>

#include "base/fail.h"
#include "base/parallel.h"
#include "base/units.h"
#include "formats/blocks.h"

namespace quern {

namespace {

/// A tensor is loaded in bands of about this size, so that little of the file is ever resident.
constexpr uint64_t band_bytes = 24 * mebibyte;

Ranges joined(const Ranges& ranges, int64_t all) {
    if (ranges.empty()) return {{0, all}};
    Ranges fewer;
    for (const Range& range : ranges) {
        if (fewer.empty() || fewer.back().end() != range.first) fewer.push_back({range.first, 0});
        fewer.back().count += range.count;
    }
    return fewer;
}

/// The tensor's rows behind `wanted` of the matrix's.
Ranges sources_of(Range wanted, const Ranges& part, int64_t expert_rows) {
    const int64_t each = count_of(part);
    Ranges sources;
    for (int64_t row = wanted.first; row < wanted.end(); row += sources.back().count) {
        int64_t within = row % each;
        auto range = part.begin();
        for (; within >= range->count; ++range) within -= range->count;
        sources.push_back(
            {row / each * expert_rows + range->first + within, std::min(range->count - within, wanted.end() - row)});
    }
    return joined(sources, 0);
}

/// What is not finite becomes zero, since no block can hold it and a drafter's fault must not stop a load.
std::vector<float> finite_columns(TensorType type, std::span<const std::byte> row, const Ranges& columns) {
    std::vector<float> values(count_of(columns));
    std::span<float> rest = values;
    for (const Range& range : columns) {
        dequantise(type, row.subspan(stored_bytes(type, range.first), stored_bytes(type, range.count)),
                   rest.first(range.count));
        rest = rest.subspan(range.count);
    }
    for (float& value : values) value = std::isfinite(value) ? value : 0;
    return values;
}

}  // namespace

const TensorInfo* Weights::find_unbound(std::string_view prefix) const {
    for (const TensorInfo* tensor : file_.starting_with(prefix)) {
        // An input scale serves only to round activations to 4 bits, which Quern never does.
        if (!tensor->name.ends_with(".input_scale") && !bound_.contains(tensor)) return tensor;
    }
    return nullptr;
}

const TensorInfo& Weights::checked(const std::string& name, int64_t columns, int64_t rows, int64_t experts) const {
    const TensorInfo& tensor = file_.tensor(name);
    if (tensor.columns() != columns || tensor.rows() != rows * experts || tensor.shape[1] != rows ||
        tensor.rows() > INT32_MAX) {
        fail("{} has the tensor {} as {} by {}, where its keys ask for {} by {}", file_.path(), name, tensor.columns(),
             tensor.rows(), columns, rows * experts);
    }
    if (columns % 32 != 0) fail("the rows of {} hold {} values, but Quern needs a multiple of 32", name, columns);
    return tensor;
}

Matrix Weights::place(PlacedMatrix placed) {
    const TensorInfo& tensor = *placed.tensor;
    placed.scales = file_.scales_of(tensor);
    bound_.insert({&tensor, placed.scales});
    placed.matrix.rows = static_cast<int32_t>(tensor.rows() / tensor.shape[1] * count_of(placed.rows));
    Matrix& matrix = placed.matrix;
    // Beside a cache, the host has only routed experts, in the device's layout.
    const bool in_host_memory = matrix.on_host && (!placement_.caches_experts() || tensor.rows() > tensor.shape[1]);
    if (placement_.caches_experts()) matrix.on_host = false;
    matrix.data = (in_host_memory ? host_arena_ : arena_).take(device_.matrix_bytes(matrix));
    return matrices_.emplace_back(std::move(placed)).matrix;
}

Matrix Weights::matrix(const std::string& name, int64_t columns, int64_t rows, const Part& part, int64_t experts) {
    const TensorInfo& tensor = checked(name, columns, rows, experts);
    const Ranges kept = joined(part.columns, columns);
    for (const Range& range : kept) {
        if (const int32_t block = type_info(tensor.type).block_values;
            range.first % block != 0 || range.count % block != 0)
            fail("{} cannot be cut into parts of {} columns, since its blocks hold {}", name, range.count, block);
    }
    PlacedMatrix placed{&tensor,
                        {.type = tensor.type, .columns = static_cast<int32_t>(count_of(kept)), .on_host = part.on_host},
                        {},
                        joined(part.rows, rows)};
    if (type_for_16_bits_ && (tensor.type == TensorType::f16 || tensor.type == TensorType::bf16)) {
        placed.matrix.type = *type_for_16_bits_;
        placed.convert = [kept, from = tensor.type, to = placed.matrix.type](
                             std::span<const std::byte> row, float /*scale*/, std::span<std::byte> quantised) {
            quantise(to, finite_columns(from, row, kept), quantised);
        };
    } else if (placed.matrix.columns < columns) {
        placed.convert = [kept, type = tensor.type](std::span<const std::byte> row, float /*scale*/,
                                                    std::span<std::byte> cut) {
            auto next = cut.begin();
            for (const Range& range : kept)
                next = std::copy_n(&row[stored_bytes(type, range.first)], stored_bytes(type, range.count), next);
        };
    }
    return place(std::move(placed));
}

Matrix Weights::coarse_copy(const std::string& name, int64_t columns, int64_t rows, const Ranges& kept) {
    const TensorInfo& tensor = checked(name, columns, rows);
    return place({&tensor,
                  {.type = TensorType::q3_k, .columns = static_cast<int32_t>(columns)},
                  [&tensor](std::span<const std::byte> row, float scale, std::span<std::byte> coarse) {
                      std::vector<float> values(tensor.columns());
                      dequantise(tensor.type, row, values);
                      for (float& value : values) value *= scale;
                      round_to_q3_k(values, coarse);
                  },
                  joined(kept, rows)});
}

Address Weights::floats(const std::string& name, int64_t count, const Ranges& part) {
    return constant(count_of(joined(part, count)), later(name, count, part));
}

Weights::Floats Weights::later(const std::string& name, int64_t count, const Ranges& part) {
    const TensorInfo& tensor = file_.tensor(name);
    bound_.insert(&tensor);
    if (tensor.values() != count) {
        fail("{} has {} values in the tensor {}, where its keys ask for {}", file_.path(), tensor.values(), name,
             count);
    }
    return [this, &tensor, kept = joined(part, count)] {
        const std::vector<float> all = file_.read_floats(tensor);
        std::vector<float> values;
        for (const Range& range : kept)
            values.insert(values.end(), all.begin() + range.first, all.begin() + range.end());
        return values;
    };
}

Address Weights::constant(int64_t count, Floats values, bool on_host) {
    const Address address = (on_host ? host_arena_ : arena_).take(count * sizeof(float));
    return floats_.emplace_back(PlacedFloats{address, std::move(values), on_host}).address;
}

void Weights::ignore(const std::string& name) {
    if (const TensorInfo* tensor = file_.find(name)) bound_.insert({tensor, file_.scales_of(*tensor)});
}

Matrix Weights::computed(TensorType type, int32_t columns, int32_t rows, Floats values) {
    Matrix matrix{.type = type, .rows = rows, .columns = columns};
    matrix.data = arena_.take(device_.matrix_bytes(matrix));
    return computed_.emplace_back(matrix, std::move(values)).first;
}

void Weights::load_matrix(Device& device, const PlacedMatrix& placed) const {
    const TensorInfo& tensor = *placed.tensor;
    const auto read = file_.read_rows(tensor);
    const std::vector<float> scales = placed.scales != nullptr ? file_.read_floats(*placed.scales) : std::vector{1.0F};
    // The rows that have one scale.
    const int64_t together = scales.size() > 1 ? count_of(placed.rows) : placed.matrix.rows;
    const uint64_t from = tensor.row_bytes();
    const uint64_t to = stored_bytes(placed.matrix.type, placed.matrix.columns);
    const auto most = static_cast<int64_t>(32 * ceil_div(band_bytes, 32 * from));
    std::vector<std::byte> converted;
    Matrix band = placed.matrix;
    for (int64_t first = 0; first < placed.matrix.rows; first += band.rows) {
        const int64_t expert = first / together;
        band.rows = static_cast<int32_t>(std::min(most, together - first % together));
        band.scale = scales[expert % scales.size()];
        const Ranges sources = sources_of({first, band.rows}, placed.rows, tensor.shape[1]);
        if (sources.size() == 1 && !placed.convert) {
            device.load_matrix(band, read(sources[0].first, band.rows).bytes);
        } else {
            converted.resize(to * band.rows);
            std::span<std::byte> rest = converted;
            for (const Range& source : sources) {
                const TensorData data = read(source.first, source.count);
                if (placed.convert) {
                    parallel_for(source.count, 0, [&](int64_t row) {
                        placed.convert(data.bytes.subspan(row * from, from), band.scale, rest.subspan(row * to, to));
                    });
                } else {
                    std::ranges::copy(data.bytes, rest.begin());
                }
                rest = rest.subspan(to * source.count);
            }
            device.load_matrix(band, converted);
        }
        band.data = band.data + device.matrix_bytes(band);
    }
}

void Weights::load(Device& device, Device& host) const {
    for (const auto& [address, make, on_host] : floats_) {
        const std::vector<float> values = make();
        (on_host ? host : device).write(address, std::as_bytes(std::span(values)));
    }
    for (const PlacedMatrix& placed : matrices_) load_matrix(placed.matrix.on_host ? host : device, placed);
    for (const auto& entry : computed_) {
        const Matrix& matrix = entry.first;
        const std::vector<float> values = entry.second();
        const uint64_t row_bytes = stored_bytes(matrix.type, matrix.columns);
        std::vector<std::byte> stored(row_bytes * matrix.rows);
        parallel_for(matrix.rows, 0, [&](int64_t row) {
            quantise(matrix.type, std::span(values).subspan(row * matrix.columns, matrix.columns),
                     std::span(stored).subspan(row * row_bytes, row_bytes));
        });
        device.load_matrix(matrix, stored);
    }
}

}  // namespace quern
