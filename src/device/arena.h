#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "device/device.h"

namespace quern {

/// Hands out consecutive parts of as few buffers as a device allows. A new arena only measures. Laying out the same
/// things again in its `allocated` form gives their real places.
class Arena {
public:
    explicit Arena(uint64_t largest_buffer_bytes = UINT64_MAX) : largest_(largest_buffer_bytes) {}

    Address take(uint64_t bytes) {
        bytes = round_up(bytes, address_alignment);
        if (sizes_.empty() || sizes_.back() + bytes > largest_) sizes_.push_back(0);
        const size_t index = sizes_.size() - 1;
        // Never `none`, so that optional operands count as present while measuring.
        const Address place{buffers_.empty() ? static_cast<Buffer>(UINT32_MAX - index) : buffers_.at(index),
                            sizes_.back()};
        sizes_.back() += bytes;
        used_ += bytes;
        return place;
    }

    uint64_t used() const { return used_; }

    /// `allocate` gives a buffer of that many bytes.
    Arena allocated(const auto& allocate) const {
        Arena real(largest_);
        for (const uint64_t size : sizes_) real.buffers_.push_back(allocate(size));
        return real;
    }

private:
    uint64_t largest_;
    std::vector<uint64_t> sizes_;
    std::vector<Buffer> buffers_;
    uint64_t used_ = 0;
};

}  // namespace quern
