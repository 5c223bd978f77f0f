#include "models/weights.h"

#include "base/fail.h"
#include "base/parallel.h"
#include "base/units.h"
#include "formats/blocks.h"

namespace quern {

namespace {

/// A tensor is loaded in bands of about this size, so that little of the file is ever resident.
constexpr uint64_t band_bytes = 24 * mebibyte;

}  // namespace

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
    placed.matrix.rows = static_cast<int32_t>(tensor.rows() / placed.parts);
    placed.matrix.data = (placed.matrix.on_host ? host_arena_ : arena_).take(device_.matrix_bytes(placed.matrix));
    return matrices_.emplace_back(std::move(placed)).matrix;
}

Matrix Weights::matrix(const std::string& name, int64_t columns, int64_t rows, bool on_host) {
    return stack(name, columns, rows, 1, on_host);
}

Matrix Weights::stack(const std::string& name, int64_t columns, int64_t rows, int64_t experts, bool on_host,
                      int32_t part, int32_t parts) {
    const TensorInfo& tensor = checked(name, columns, rows * parts, experts);
    return place({&tensor,
                  {.type = tensor.type, .columns = static_cast<int32_t>(columns), .on_host = on_host},
                  {},
                  part,
                  parts});
}

Matrix Weights::columns_of(const std::string& name, int64_t columns, int64_t rows, int64_t first, int64_t count) {
    const TensorInfo& tensor = checked(name, columns, rows);
    if (const int32_t block = type_info(tensor.type).block_values; first % block != 0 || count % block != 0) {
        fail("{} cannot be cut into parts of {} columns, since its blocks hold {}", name, count, block);
    }
    return place({&tensor,
                  {.type = tensor.type, .columns = static_cast<int32_t>(count)},
                  [offset = stored_bytes(tensor.type, first)](std::span<const std::byte> row, float /*scale*/,
                                                              std::span<std::byte> part) {
                      std::copy_n(&row[offset], part.size(), part.begin());
                  }});
}

Matrix Weights::coarse_copy(const std::string& name, int64_t columns, int64_t rows) {
    const TensorInfo& tensor = checked(name, columns, rows);
    return place({&tensor,
                  {.type = TensorType::q3_k, .columns = static_cast<int32_t>(columns)},
                  [&tensor](std::span<const std::byte> row, float scale, std::span<std::byte> coarse) {
                      std::vector<float> values(tensor.columns());
                      dequantise(tensor.type, row, values);
                      for (float& value : values) value *= scale;
                      round_to_q3_k(values, coarse);
                  }});
}

Weights::Floats Weights::later(const std::string& name, int64_t count) const {
    const TensorInfo& tensor = file_.tensor(name);
    if (tensor.values() != count) {
        fail("{} has {} values in the tensor {}, where its keys ask for {}", file_.path(), tensor.values(), name,
             count);
    }
    return [this, &tensor] { return file_.read_floats(tensor); };
}

Address Weights::constant(int64_t count, Floats values) {
    return floats_.emplace_back(PlacedFloats{arena_.take(count * sizeof(float)), std::move(values)}).address;
}

void Weights::load_matrix(Device& device, const PlacedMatrix& placed) const {
    const TensorInfo& tensor = *placed.tensor;
    const auto read = file_.read_rows(tensor);
    const std::vector<float> scales = placed.scales != nullptr ? file_.read_floats(*placed.scales) : std::vector{1.0F};
    // The rows that are contiguous in the file and have one scale.
    const int64_t together =
        placed.parts > 1 || scales.size() > 1 ? tensor.shape[1] / placed.parts : placed.matrix.rows;
    const uint64_t from = tensor.row_bytes();
    const uint64_t to = stored_bytes(placed.matrix.type, placed.matrix.columns);
    const auto most = static_cast<int64_t>(32 * ceil_div(band_bytes, 32 * from));
    std::vector<std::byte> converted;
    Matrix band = placed.matrix;
    for (int64_t first = 0; first < placed.matrix.rows; first += band.rows) {
        const int64_t expert = first / together;
        band.rows = static_cast<int32_t>(std::min(most, together - first % together));
        band.scale = scales[expert % scales.size()];
        const TensorData data = read((expert * placed.parts + placed.part) * together + first % together, band.rows);
        if (placed.convert) {
            converted.resize(to * band.rows);
            parallel_for(band.rows, 0, [&](int64_t row) {
                placed.convert(data.bytes.subspan(row * from, from), band.scale,
                               std::span(converted).subspan(row * to, to));
            });
        }
        device.load_matrix(band, placed.convert ? converted : data.bytes);
        band.data = band.data + device.matrix_bytes(band);
    }
}

void Weights::load(Device& device) const {
    for (const auto& [address, make] : floats_) {
        const std::vector<float> values = make();
        device.write(address, std::as_bytes(std::span(values)));
    }
    for (const PlacedMatrix& placed : matrices_) load_matrix(device, placed);
}

}  // namespace quern
