#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "formats/block_dispatch.h"
#include "formats/blocks.h"
#include "formats/table_runs.h"

namespace quern {
namespace {

template <class Layout>
void decode_block(const uint8_t* block, float* values) {
    constexpr blocks::Shape shape = Layout::shape;
    blocks::Fields fields;
    blocks::unpack<Layout>(block, fields);
    for (int group = 0; group < shape.groups(); ++group) {
        float scale = f16_to_float(fields.scale);
        float offset = f16_to_float(fields.minimum);
        if constexpr (shape.groups() > 1) {
            scale *= static_cast<float>(fields.group_scales[group] - shape.scale_zero);
            offset *= -static_cast<float>(fields.group_minimums[group]);
        }
        const int first = group * shape.group_values;
        for (int i = 0; i < shape.group_values; ++i) {
            const float scaled = scale * static_cast<float>(fields.codes[first + i] - shape.code_zero);
            values[first + i] = shape.has_minimum ? scaled + offset : scaled;
        }
    }
}

void decode_run(const tables::Format& format, tables::Run<uint32_t> run, float* values) {
    run.complete(format);
    uint32_t entries[8] = {};
    for (int i = 0; i < format.indices(); ++i) {
        run.index(format, i, entries[i]);
        entries[i] = tables::shared_tables.codebooks[format.codebook + entries[i]];
    }
    const int8_t* levels = tables::shared_tables.values[static_cast<int>(format.values)];
    for (int which = 0; which < 4; ++which) {
        uint32_t word = 0;
        uint32_t factor = 0;
        run.word(format, which, entries, word);
        run.factor(format, which / 2, factor);
        float scale = f16_to_float(run.scale);
        if (format.factor == tables::Factor::linear) scale *= format.step * static_cast<float>(factor) + format.base;
        if (format.factor == tables::Factor::e8m0) scale = std::ldexp(1.0F, static_cast<int>(factor) - 128);
        if (format.factor == tables::Factor::e4m3) scale = f16_to_float(factor << 7) * 128;
        for (int i = 0; i < 8; ++i)
            *values++ = scale * static_cast<float>(levels[word >> (i % 4 * 8 + i / 4 * 4) & 15]);
    }
}

template <float (*widen)(uint16_t)>
void decode_halves(const uint8_t* bytes, std::span<float> values) {
    for (float& value : values) {
        uint16_t bits = 0;
        std::memcpy(&bits, bytes, sizeof bits);
        value = widen(bits);
        bytes += sizeof bits;
    }
}

}  // namespace

void dequantise(TensorType type, std::span<const std::byte> stored, std::span<float> values) {
    blocks::require_whole_blocks(type, values.size(), stored.size());
    const auto* bytes = reinterpret_cast<const uint8_t*>(stored.data());
    if (type == TensorType::f32) {
        std::copy(stored.begin(), stored.end(), std::as_writable_bytes(values).begin());
    } else if (type == TensorType::f16) {
        decode_halves<f16_to_float>(bytes, values);
    } else if (type == TensorType::bf16) {
        decode_halves<bf16_to_float>(bytes, values);
    } else if (is_table_type(type)) {
        for (int64_t run = 0; run < std::ssize(values) / 32; ++run) {
            decode_run(tables::format_of(type), tables::read_run(type, stored.data(), run), &values[32 * run]);
        }
    } else {
        const int32_t block_bytes = type_info(type).block_bytes;
        blocks::with_layout(type, [&]<class Layout>(Layout) {
            for (size_t first = 0; first < values.size(); first += Layout::shape.values, bytes += block_bytes) {
                decode_block<Layout>(bytes, &values[first]);
            }
        });
    }
}

}  // namespace quern
