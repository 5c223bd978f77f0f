#pragma once

#include <functional>
#include <string>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "formats/model_file.h"

namespace quern {

/// Gives each tensor that a model asks for a place on a device, after checking its shape, and later loads them all.
class Weights {
public:
    Weights(const ModelFile& file, Device& device, Arena& arena) : file_(file), device_(device), arena_(arena) {}

    const ModelFile& file() const { return file_; }
    bool has(const std::string& name) const { return file_.find(name) != nullptr; }

    Matrix matrix(const std::string& name, int64_t columns, int64_t rows);
    /// `count` of its columns, from `first`.
    Matrix columns_of(const std::string& name, int64_t columns, int64_t rows, int64_t first, int64_t count);
    /// A copy in about 3.4 bits a weight, quickly made. `columns` is a multiple of 256.
    Matrix coarse_copy(const std::string& name, int64_t columns, int64_t rows);
    /// A tensor of any shape with this many values, as f32.
    Address floats(const std::string& name, int64_t count);
    /// The same, to be changed or joined before it goes to `constant`.
    std::vector<float> read_floats(const std::string& name, int64_t count) const;
    Address constant(std::vector<float> values);

    void load() const;

private:
    struct PlacedMatrix {
        const TensorInfo* tensor;
        Matrix matrix;
        /// Makes a row of the matrix from the tensor's, if they differ.
        std::function<void(std::span<const std::byte>, std::span<std::byte>)> convert;
    };
    struct PlacedFloats {
        Address address;
        std::vector<float> values;
    };

    const TensorInfo& checked(const std::string& name, int64_t columns, int64_t rows) const;
    Matrix place(PlacedMatrix placed);

    const ModelFile& file_;
    Device& device_;
    Arena& arena_;
    std::vector<PlacedMatrix> matrices_;
    std::vector<PlacedFloats> floats_;
};

}  // namespace quern
