#pragma once

#include <memory>
#include <span>

#include "base/host_memory.h"
#include "base/mapped_file.h"
#include "formats/tensor_info.h"

namespace quern {

/// A tensor's place in a file, which it keeps mapped.
struct MappedTensor {
    std::shared_ptr<const MappedFile> file;
    std::span<const std::byte> bytes;

    TensorData read_unmapped() const {
        const std::shared_ptr<std::byte> copy = allocate_host_block(bytes.size(), alignof(std::max_align_t));
        file->read(bytes, copy.get());
        return {{copy.get(), bytes.size()}, copy};
    }

    TensorData read() const {
        MappedFile::prefetch(bytes);
        const auto evict = [tensor = *this](const void* /*start*/) { MappedFile::evict(tensor.bytes); };
        return {bytes, std::shared_ptr<const void>(bytes.data(), evict)};
    }
};

}  // namespace quern
