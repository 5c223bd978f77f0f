#include "models/weights.h"

#include "base/fail.h"
#include "base/host_memory.h"
#include "base/parallel.h"
#include "formats/blocks.h"

namespace quern {

const TensorInfo& Weights::checked(const std::string& name, int64_t columns, int64_t rows) const {
    const TensorInfo& tensor = file_.tensor(name);
    if (tensor.columns() != columns || tensor.rows() != rows || tensor.shape[1] != rows) {
        fail("{} has the tensor {} as {} by {}, where its keys ask for {} by {}", file_.path(), name, tensor.columns(),
             tensor.rows(), columns, rows);
    }
    if (columns % 32 != 0) fail("the rows of {} hold {} values, but Quern needs a multiple of 32", name, columns);
    return tensor;
}

Matrix Weights::place(PlacedMatrix placed) {
    placed.matrix.rows = static_cast<int32_t>(placed.tensor->rows());
    placed.matrix.data = arena_.take(device_.matrix_bytes(placed.matrix));
    return matrices_.emplace_back(std::move(placed)).matrix;
}

Matrix Weights::matrix(const std::string& name, int64_t columns, int64_t rows) {
    const TensorInfo& tensor = checked(name, columns, rows);
    return place({&tensor, {.type = tensor.type, .columns = static_cast<int32_t>(columns)}});
}

Matrix Weights::columns_of(const std::string& name, int64_t columns, int64_t rows, int64_t first, int64_t count) {
    const TensorInfo& tensor = checked(name, columns, rows);
    if (const int32_t block = type_info(tensor.type).block_values; first % block != 0 || count % block != 0) {
        fail("{} cannot be cut into parts of {} columns, since its blocks hold {}", name, count, block);
    }
    return place(
        {&tensor,
         {.type = tensor.type, .columns = static_cast<int32_t>(count)},
         [offset = stored_bytes(tensor.type, first)](std::span<const std::byte> row, std::span<std::byte> part) {
             std::copy_n(&row[offset], part.size(), part.begin());
         }});
}

Matrix Weights::coarse_copy(const std::string& name, int64_t columns, int64_t rows) {
    const TensorInfo& tensor = checked(name, columns, rows);
    return place({&tensor,
                  {.type = TensorType::q3_k, .columns = static_cast<int32_t>(columns)},
                  [&tensor](std::span<const std::byte> row, std::span<std::byte> coarse) {
                      std::vector<float> values(tensor.columns());
                      dequantise(tensor.type, row, values);
                      round_to_q3_k(values, coarse);
                  }});
}

Address Weights::floats(const std::string& name, int64_t count) {
    return constant(read_floats(name, count));
}

std::vector<float> Weights::read_floats(const std::string& name, int64_t count) const {
    const TensorInfo& tensor = file_.tensor(name);
    if (tensor.values() != count) {
        fail("{} has {} values in the tensor {}, where its keys ask for {}", file_.path(), tensor.values(), name,
             count);
    }
    return file_.read_floats(tensor);
}

Address Weights::constant(std::vector<float> values) {
    const Address address = arena_.take(values.size() * sizeof(float));
    floats_.push_back({address, std::move(values)});
    return address;
}

void Weights::load() const {
    for (const auto& [address, values] : floats_) device_.write(address, std::as_bytes(std::span(values)));
    for (const PlacedMatrix& placed : matrices_) {
        const TensorData data = file_.read(*placed.tensor);
        if (!placed.convert) {
            device_.load_matrix(placed.matrix, data.bytes);
            continue;
        }
        const uint64_t from = placed.tensor->row_bytes();
        const uint64_t to = stored_bytes(placed.matrix.type, placed.matrix.columns);
        const HostBlock block = allocate_host_block(to * placed.matrix.rows, address_alignment);
        const std::span converted(block.get(), to * placed.matrix.rows);
        parallel_for(placed.matrix.rows, 0, [&](int64_t row) {
            placed.convert(data.bytes.subspan(row * from, from), converted.subspan(row * to, to));
        });
        device_.load_matrix(placed.matrix, converted);
    }
}

}  // namespace quern
