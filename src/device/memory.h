#pragma once

#include <cstdint>

#include "formats/tensor_type.h"

namespace quern {

/// One allocation on one device.
enum class Buffer : uint32_t { none = 0 };

/// Everything that an operation names starts at a multiple of this many bytes.
inline constexpr uint64_t address_alignment = 256;

/// A place in device memory. The default value means "absent" where an operand is optional.
struct Address {
    Buffer buffer = Buffer::none;
    uint64_t offset = 0;

    constexpr explicit operator bool() const { return buffer != Buffer::none; }
    constexpr Address operator+(uint64_t bytes) const { return {buffer, offset + bytes}; }
};

/// Weights that map `columns` inputs to `rows` outputs, in a layout that the back end chooses (see
/// Device::load_matrix). `columns` is a multiple of 32 and of the type's block; `rows` is any positive number.
struct Matrix {
    Address data;
    TensorType type = TensorType::f32;
    int32_t rows = 0;
    int32_t columns = 0;
    /// NVFP4 only: what its weights are multiplied by. Loading stores it with them, and nothing else reads it.
    float scale = 1;
    /// It lies in a buffer of Device::allocate_shared, as device/host_tiles.h lays it out.
    bool on_host = false;
};

/// Which side of a matrix product activations stand on. A back end picks a format for each.
enum class ActivationRole : uint32_t { input, output };

/// `width` values for each row of the batch, in a format that the back end chooses and that may depend on the batch's
/// shape: producers write what the consumer reads fastest. Only operations of one segment can interpret them, except
/// that the output role has one format in all batches of generated rows.
/// Either role carries the whole range of f32.
struct Activations {
    Address data;
    int32_t width = 0;
};

}  // namespace quern
