#include <algorithm>
#include <optional>

#include "base/half.h"
#include "formats/block_dispatch.h"
#include "formats/blocks.h"
#include "formats/grid_search.h"

namespace quern {
namespace {

using namespace blocks;

uint16_t to_scale(float value) {
    return float_to_f16(std::clamp(value, -largest_f16, largest_f16));
}

CodeRange code_range(const Shape& shape) {
    // Integer kernels negate weights, which -128 would not survive.
    return {static_cast<float>(std::max(-shape.code_zero, -127)),
            static_cast<float>(shape.code_levels - 1 - shape.code_zero)};
}

void choose_codes(const Shape& shape, std::span<const float> values, Grid grid, uint8_t* codes) {
    const CodeRange range = code_range(shape);
    const float inverse = reciprocal(grid.scale);
    for (const float value : values) {
        *codes++ =
            static_cast<uint8_t>(static_cast<int>(range.nearest((value - grid.offset) * inverse)) + shape.code_zero);
    }
}

void fit_single_group(const Shape& shape, std::span<const float> values, Fields& fields) {
    const Group group(values, code_range(shape));
    const Grid grid = shape.has_minimum ? group.best_affine(largest_f16) : group.best_symmetric();
    fields.scale = to_scale(grid.scale);
    fields.minimum = to_scale(grid.offset);
    choose_codes(shape, values, {f16_to_float(fields.scale), f16_to_float(fields.minimum)}, fields.codes.data());
}

/// Each group's own best grid sets the block's two units. A group then takes the multiples of them that fit its values
/// best, which are often not the ones nearest to its own grid.
void fit_groups(const Shape& shape, std::span<const float> values, Fields& fields) {
    const auto values_of = [&](int group) {
        return values.subspan(size_t{1} * group * shape.group_values, shape.group_values);
    };
    std::array<std::optional<Group>, 16> groups;
    std::array<Grid, 16> ideal;
    Grid widest;
    for (int j = 0; j < shape.groups(); ++j) {
        const Group& group = groups[j].emplace(values_of(j), code_range(shape));
        ideal[j] = shape.has_minimum ? group.best_affine(0) : group.best_symmetric();
        if (std::fabs(ideal[j].scale) > std::fabs(widest.scale)) widest.scale = ideal[j].scale;
        widest.offset = std::min(widest.offset, ideal[j].offset);
    }

    const CodeRange factors{static_cast<float>(-shape.scale_zero),
                            static_cast<float>(shape.scale_levels - 1 - shape.scale_zero)};
    fields.scale = to_scale(widest.scale / (shape.has_minimum ? factors.highest : factors.lowest));
    fields.minimum = to_scale(std::fabs(widest.offset) / factors.highest);
    const Grid unit{f16_to_float(fields.scale), -f16_to_float(fields.minimum)};

    for (int j = 0; j < shape.groups(); ++j) {
        const Grid wanted{ideal[j].scale * reciprocal(unit.scale), ideal[j].offset * reciprocal(unit.offset)};
        Candidates multiples;
        Candidates grids;
        for (int lane = 0; lane < candidate_count; ++lane) {
            const int scale_step = shape.has_minimum ? lane / 4 : lane;
            const float scale_shift = static_cast<float>(scale_step) - (shape.has_minimum ? 1.5F : 7.5F);
            const float offset_shift = static_cast<float>(lane % 4) - 1.5F;
            multiples[lane] = {factors.nearest(wanted.scale + scale_shift),
                               factors.nearest(wanted.offset + offset_shift)};
            grids[lane] = {multiples[lane].scale * unit.scale, multiples[lane].offset * unit.offset};
        }
        const int best = groups[j]->best_of(grids);
        fields.group_scales[j] = static_cast<uint8_t>(static_cast<int>(multiples[best].scale) + shape.scale_zero);
        fields.group_minimums[j] = shape.has_minimum ? static_cast<uint8_t>(multiples[best].offset) : 0;
        choose_codes(shape, values_of(j), grids[best], &fields.codes[size_t{1} * j * shape.group_values]);
    }
}

template <uint16_t (*narrow)(float)>
void encode_halves(std::span<const float> values, uint8_t* bytes) {
    for (const float value : values) {
        const uint16_t bits = narrow(value);
        std::memcpy(bytes, &bits, sizeof bits);
        bytes += sizeof bits;
    }
}

void encode_blocks(TensorType type, std::span<const float> values, uint8_t* bytes) {
    const auto info = type_info(type);
    for (const float value : values) {
        if (!std::isfinite(value)) fail("the value {} cannot be stored as {}", value, info.name);
    }
    std::fill_n(bytes, stored_bytes(type, values.size()), 0);
    with_layout(type, [&]<class Layout>(Layout) {
        constexpr Shape shape = Layout::shape;
        constexpr auto fit = shape.groups() == 1 ? fit_single_group : fit_groups;
        Fields fields{};
        for (size_t first = 0; first < values.size(); first += shape.values, bytes += info.block_bytes) {
            fit(shape, values.subspan(first, shape.values), fields);
            Layout::transfer(Packer(bytes), fields);
        }
    });
}

}  // namespace

void round_to_q3_k(std::span<const float> values, std::span<std::byte> stored) {
    using Q3 = Layout<TensorType::q3_k>;
    require_whole_blocks(TensorType::q3_k, values.size(), stored.size());
    std::fill(stored.begin(), stored.end(), std::byte{});
    for (size_t first = 0; first < values.size(); first += 256) {
        std::array<float, 16> scales{};
        float widest = 0;
        for (size_t group = 0; group < 16; ++group) {
            float most = 0;
            float least = 0;
            for (const float value : values.subspan(first + 16 * group, 16)) {
                most = value > most ? value : most;
                least = value < least ? value : least;
            }
            // The extreme gets the one code that has no opposite.
            scales[group] = (most > -least ? most : least) / -4;
            if (std::fabs(scales[group]) > std::fabs(widest)) widest = scales[group];
        }
        Fields fields{.scale = to_scale(widest / -32)};
        const float unit = f16_to_float(fields.scale);
        for (size_t group = 0; group < 16; ++group) {
            const float multiple = CodeRange{-32, 31}.nearest(scales[group] * reciprocal(unit));
            fields.group_scales[group] = static_cast<uint8_t>(multiple + 32);
            const float inverse = reciprocal(multiple * unit);
            for (size_t i = 16 * group; i < 16 * group + 16; ++i) {
                fields.codes[i] = static_cast<uint8_t>(CodeRange{-4, 3}.nearest(values[first + i] * inverse) + 4);
            }
        }
        Q3::transfer(Packer(reinterpret_cast<uint8_t*>(&stored[stored_bytes(TensorType::q3_k, first)])), fields);
    }
}

void quantise(TensorType type, std::span<const float> values, std::span<std::byte> stored) {
    require_whole_blocks(type, values.size(), stored.size());
    auto* bytes = reinterpret_cast<uint8_t*>(stored.data());
    if (type == TensorType::f32) {
        std::copy_n(std::as_bytes(values).begin(), stored.size(), stored.begin());
    } else if (type == TensorType::f16) {
        encode_halves<float_to_f16>(values, bytes);
    } else if (type == TensorType::bf16) {
        encode_halves<float_to_bf16>(values, bytes);
    } else {
        encode_blocks(type, values, bytes);
    }
}

}  // namespace quern
