// Kernels that treat each row on its own.

#include "backends/gpu/kernels/norms.h"

namespace quern::gpu {
namespace kernels {

struct AddAndNorm {
    Batch batch;
    float* residual;
    OutputRows addend;
    Norm norm;
    InputRows output;
    int width;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        add_then_norm(residual, row, width, addend.values != nullptr, norm, output, shared,
                      [&](int column) { return load_values<8>(addend, row, column); });
    }
};

struct ReduceKernel {
    Reduce own;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= own.batch.counts->rows) return;
        const int width = own.output.width;
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            const int64_t place = int64_t{row} * width + column;
            Floats<8> values = view<Floats<8>>(own.residual + place);
            QUERN_UNROLL
            for (int part = 0; part < op::max_parts; ++part) {
                if (part >= own.count) continue;
                const Floats<8> added = view<Floats<8>>(own.parts[part] + place);
                QUERN_UNROLL
                for (int i = 0; i < 8; ++i) values.at[i] += added.at[i];
            }
            view<Floats<8>>(own.residual + place) = values;
            view<Floats<8>>(own.spent + place) = {};
        }
        if (own.norm.weight == nullptr) return;
        store_row(own.output, row, 0, width,
                  normed(width, own.norm, shared, runs_of(own.residual + int64_t{row} * width)));
    }
};

struct HeadNorm {
    Batch batch;
    const float* residual;
    Norm norm;
    float* hidden;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int index = block_x();
        if (index >= batch.counts->outputs) return;
        const int width = output.width;
        const auto values_at =
            normed(width, norm, shared, runs_of(residual + int64_t{batch.output_rows[index]} * width));
        store_row(output, index, 0, width, [&](int column) {
            return view<Floats<8>>(hidden + int64_t{index} * width + column) = values_at(column);
        });
    }
};

struct Swiglu {
    Batch batch;
    OutputRows products;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        store_row(output, row, 0, output.width, [&](int column) {
            Floats<8> values = load_values<8>(products, row, column);
            const Floats<8> up = load_values<8>(products, row, output.width + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] = silu(values.at[i]) * up.at[i];
            return values;
        });
    }
};

struct JoinHiddenKernel {
    JoinHidden join;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= join.batch.counts->rows) return;
        const int width = join.output.width / 2;
        const BatchSpan span = join.batch.spans[join.batch.rows[row].span];
        if (block_y() == 0) {
            const float* embedded = join.embedded + int64_t{row} * width;
            store_row(join.output, row, 0, width, normed(width, join.embedded_norm, shared, runs_of(embedded)));
        } else if (row == span.first_row && span.past == 0) {
            store_row(join.output, row, width, width, [](int /*column*/) { return Floats<8>{}; });
        } else {
            const float* before = row > span.first_row ? join.residual + int64_t{row - 1} * width
                                                       : join.carried + span.slot * join.slot_floats;
            const auto hidden = normed(width, join.final_norm, shared, runs_of(before));
            store_row(join.output, row, width, width, normed(width, join.hidden_norm, shared, hidden));
        }
    }
};

struct Carry {
    Batch batch;
    const float* residual;
    int width;
    float* carried;
    int64_t slot_floats;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        if (block_x() >= batch.counts->spans) return;
        const BatchSpan span = batch.spans[block_x()];
        if (span.kept() == 0) return;
        const float* last = residual + int64_t{span.first_row + span.kept() - 1} * width;
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            view<Floats<8>>(carried + span.slot * slot_floats + column) = view<Floats<8>>(last + column);
        }
    }
};

struct Clear {
    float* plain;
    int width;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            view<Floats<8>>(plain + int64_t{block_x()} * width + column) = {};
        }
    }
};

struct Convert {
    Batch batch;
    float* plain;
    InputRows input;
    OutputRows output;
    bool packing;

    QUERN_DEVICE float input_value(int row, int column) const {
        if (input.runs == nullptr) return low_bf16(input.values[input.offset(row, column)]);
        const QuantisedRun& run = input.runs[row * (input.width / 32) + column / 32];
        return run.scales[column % 32 / 16] * (&view<int8_t>(run.codes))[column % 32];
    }

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        const bool is_input = input.values != nullptr;
        const int width = is_input ? input.width : output.width;
        float* own = plain + int64_t{row} * width;
        if (packing && is_input) return store_row(input, row, 0, width, runs_of(own));
        const float factor = norm_factor(input, row);
        for (int column = thread_index(); column < width; column += row_threads) {
            const int64_t index = int64_t{row} * output.stride + column;
            if (!packing) {
                own[column] = is_input ? factor * input_value(row, column) : load_value(output, row, column);
            } else if (output.narrow) {
                view<float>(output.values + 4 * index) = own[column];
            } else {
                view<uint16_t>(output.values + 2 * index) = to_bf16(own[column]);
            }
        }
    }
};

}  // namespace kernels

using kernels::row_threads;

Launch add_and_norm(const Batch& batch, float* residual, const OutputRows& addend, const Norm& norm,
                    const InputRows& output) {
    const bool adds = addend.values != nullptr;
    const int width = adds ? addend.width : output.width;
    Launch result =
        launch(adds ? "add_norm" : "norm", kernels::AddAndNorm{batch, residual, addend, norm, output, width},
               {batch.shape.rows}, row_threads, 4 * warp_lanes);
    result.bytes = (adds ? 12.0 : 6.0) * batch.shape.rows * width;
    return result;
}

Launch reduce(const Reduce& reduce) {
    Launch result = launch("reduce_add_norm", kernels::ReduceKernel{reduce}, {reduce.batch.shape.rows}, row_threads,
                           4 * warp_lanes);
    result.bytes = (14.0 + 4 * reduce.count) * reduce.batch.shape.rows * reduce.output.width;
    return result;
}

Launch swiglu(const Batch& batch, const OutputRows& products, const InputRows& output) {
    Launch result = launch("swiglu", kernels::Swiglu{batch, products, output}, {batch.shape.rows}, row_threads);
    result.bytes = 6.0 * batch.shape.rows * output.width;
    return result;
}

Launch head_norm(const Batch& batch, const float* residual, const Norm& norm, float* hidden, const InputRows& output) {
    return launch("head_norm", kernels::HeadNorm{batch, residual, norm, hidden, output}, {batch.shape.outputs},
                  row_threads, 4 * warp_lanes);
}

Launch join_hidden(const JoinHidden& join) {
    return launch("join_hidden", kernels::JoinHiddenKernel{join}, {join.batch.shape.rows, 2}, row_threads,
                  4 * warp_lanes);
}

Launch carry(const Batch& batch, const float* residual, int32_t width, float* carried, int64_t slot_floats) {
    return launch("carry", kernels::Carry{batch, residual, width, carried, slot_floats}, {batch.shape.spans},
                  row_threads);
}

Launch clear(const Batch& batch, float* plain, int32_t width) {
    return launch("clear", kernels::Clear{plain, width}, {batch.shape.rows}, row_threads);
}

Launch convert(const Batch& batch, float* plain, const InputRows& input, const OutputRows& output, bool packing) {
    return launch("convert", kernels::Convert{batch, plain, input, output, packing}, {batch.shape.rows}, row_threads);
}

}  // namespace quern::gpu
