// Kernels that treat each row separately.

#include "backends/gpu/kernels/activation.h"
#include "backends/gpu/kernels/norms.h"
#include "backends/gpu/row_args.h"

namespace quern::gpu {
namespace kernels {

template <class Values>
QUERN_DEVICE auto normed_if_weighted(int width, const RmsNorm& norm, std::byte* shared, Values values_at) {
    const float factor = norm.weight != nullptr ? row_factor(width, norm, shared, values_at) : 1;
    return [=](int column) {
        return norm.weight != nullptr ? weighted(values_at(column), factor, norm, column) : values_at(column);
    };
}

struct AddAndNorm : AddAndNormArgs {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        join_residual(residual, row, addend.width, addend.values != nullptr, shared, [&](Floats<8> values, int column) {
            const Floats<8> added =
                addend.small_batch
                    ? load_values<8>(addend, row, column)
                    : sum_of_parts(&view<uint16_t>(addend.values) + int64_t{row} * addend.stride + column, parts,
                                   batch.shape.rows * addend.stride);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] += added.at[i];
            return bias != nullptr ? plus(values, bias + column) : values;
        });
    }
};

struct AddNormedPair {
    AddNormedPairArgs args;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= args.batch.counts->rows) return;
        const int width = args.residual.normed.width;
        float* first = args.parts[0] + int64_t{row} * width;
        float* second = args.parts[1] + int64_t{row} * width;
        const auto first_at = normed(width, args.norms[0], shared, runs_of(first));
        const auto second_at = normed(width, args.norms[1], shared, runs_of(second));
        join_residual(args.residual, row, width, true, shared, [&](Floats<8> values, int column) {
            const Floats<8> of_first = first_at(column);
            const Floats<8> of_second = second_at(column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] += of_first.at[i] + of_second.at[i];
            return values;
        });
        // Each thread clears only what it alone has read.
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            view<Floats<8>>(first + column) = {};
            view<Floats<8>>(second + column) = {};
        }
    }
};

struct LayerNorm : LayerNormArgs {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        const int width = output.width;
        float* stream_row = residual + int64_t{row} * width;
        float total = 0;
        for (int column = 8 * thread_index(); column < width; column += row_step) {
            Floats<8> values = view<Floats<8>>(stream_row + column);
            if (shift != nullptr) view<Floats<8>>(stream_row + column) = values = plus(values, shift + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) total += values.at[i];
        }
        if (norm.weight == nullptr) return;
        const float mean = sum_block(total, &view<float>(shared)) / static_cast<float>(width);
        const auto values_at = normed(width, norm, shared, [&](int column) {
            Floats<8> values = view<Floats<8>>(stream_row + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] -= mean;
            return values;
        });
        store_row(output, row, 0, width, [&](int column) { return plus(values_at(column), bias + column); });
    }
};

struct HeadNorm {
    Batch batch;
    const float* residual;
    RmsNorm norm;
    float* hidden;
    InputRows output;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int index = block_x();
        if (index >= batch.counts->outputs) return;
        const int width = output.width;
        const auto values_at =
            normed_if_weighted(width, norm, shared, runs_of(residual + int64_t{batch.output_rows[index]} * width));
        store_row(output, index, 0, width, [&](int column) {
            return view<Floats<8>>(hidden + int64_t{index} * width + column) = values_at(column);
        });
    }
};

struct ActivateKernel {
    ActivateArgs args;

    /// The expert blocks are in the order of their rows, so the last that starts at or before a row holds it.
    QUERN_DEVICE int expert_of(int row) const {
        int first = 0;
        for (int end = args.expert_block_count; end - first > 1;) {
            const int middle = (first + end) / 2;
            if (args.expert_blocks[middle].first_row <= row) {
                first = middle;
            } else {
                end = middle;
            }
        }
        return args.expert_blocks[first].expert;
    }

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int row = block_x();
        if (row >= args.batch.counts->rows) return;
        const int width = args.output.width;
        const bool biased = args.activation.biases[0] != nullptr || args.activation.biases[1] != nullptr;
        const int first_bias = biased && args.expert_block_count > 0 ? expert_of(row) * width : 0;
        // Without a gate both loads are the same one, which keeps a branch from between them.
        const int first_up = args.products.width - width;
        store_row(args.output, row, 0, width, [&](int column) {
            Floats<8> values =
                activated(args.activation, first_bias + column, load_values<8>(args.products, row, column),
                          load_values<8>(args.products, row, first_up + column));
            if (args.factors == nullptr) return values;
            const Floats<8> factors = view<Floats<8>>(args.factors + int64_t{row} * width + column);
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) values.at[i] *= factors.at[i];
            return values;
        });
    }
};

struct JoinHiddenKernel {
    JoinHiddenArgs join;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= join.batch.counts->rows) return;
        const int width = join.output.width / 2;
        const BatchSpan span = join.batch.spans[join.batch.rows[row].span];
        if (block_y() == 0) {
            const float* embedded = join.embedded + int64_t{row} * width;
            store_row(join.output, row, 0, width,
                      normed_if_weighted(width, join.embedded_norm, shared, runs_of(embedded)));
        } else if (row == span.first_row && span.past == 0) {
            store_row(join.output, row, width, width, [](int /*column*/) { return Floats<8>{}; });
        } else {
            const float* before = row > span.first_row ? join.residual + int64_t{row - 1} * width
                                                       : join.carried + span.slot * join.slot_floats;
            const auto hidden = normed_if_weighted(width, join.final_norm, shared, runs_of(before));
            store_row(join.output, row, width, width, normed_if_weighted(width, join.hidden_norm, shared, hidden));
        }
    }
};

struct Carry : CarryArgs {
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

struct CopyColumns : CopyColumnsArgs {
    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int64_t row = block_x();
        if (row >= batch.counts->rows) return;
        for (int column = thread_index(); column < count; column += row_threads) {
            const float value = from[row * from_width + column];
            to[row * to_width + column] = value < least ? least : value > most ? most : value;
        }
    }
};

struct Convert : ConvertArgs {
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
        float* plain_row = plain + int64_t{row} * width;
        if (packing && is_input) return store_row(input, row, 0, width, runs_of(plain_row));
        const float factor = norm_factor(input, row);
        for (int column = thread_index(); column < width; column += row_threads) {
            const int64_t index = int64_t{row} * output.stride + column;
            if (!packing) {
                plain_row[column] = is_input ? factor * input_value(row, column) : load_value(output, row, column);
            } else if (output.small_batch) {
                view<float>(output.values + 4 * index) = plain_row[column];
            } else {
                view<uint16_t>(output.values + 2 * index) = to_bf16(plain_row[column]);
            }
        }
    }
};

struct GroupNorm : GroupNormArgs {
    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        const int size = output.width / groups;
        const int first = block_y() * size;
        const RmsNorm of_group{norm.weight + first, norm.epsilon};
        store_row(output, row, first, size,
                  normed(size, of_group, shared, runs_of(plain + int64_t{row} * output.width + first)));
    }
};

struct SoftCap : SoftCapArgs {
    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        if (block_x() >= batch.counts->outputs) return;
        float* row = logits + int64_t{block_x()} * vocabulary;
        const int end = smaller(vocabulary, (block_y() + 1) * block_logits);
        for (int token = block_y() * block_logits + thread_index(); token < end; token += row_threads)
            row[token] = cap * (2 * sigmoid(slope * row[token]) - 1);
    }
};

}  // namespace kernels

using kernels::row_threads;

namespace {

Launch row_launch(const AddAndNormArgs& args) {
    const bool adds = args.addend.values != nullptr;
    Launch result = launch(adds ? "add_norm" : "norm", kernels::AddAndNorm{args}, {args.batch.shape.rows}, row_threads,
                           4 * warp_lanes);
    result.bytes = (adds ? 12.0 : 6.0) * args.batch.shape.rows * args.addend.width;
    return result;
}

Launch row_launch(const ReduceArgs& args) {
    return reduce_parts(args);
}

Launch row_launch(const AddNormedPairArgs& args) {
    Launch result =
        launch("add_normed_pair", kernels::AddNormedPair{args}, {args.batch.shape.rows}, row_threads, 4 * warp_lanes);
    result.bytes = args.bytes();
    return result;
}

Launch row_launch(const LayerNormArgs& args) {
    return launch("layer_norm", kernels::LayerNorm{args}, {args.batch.shape.rows}, row_threads, 4 * warp_lanes);
}

Launch row_launch(const ActivateArgs& args) {
    Launch result = launch(args.name(), kernels::ActivateKernel{args}, {args.batch.shape.rows}, row_threads);
    result.bytes = args.bytes();
    return result;
}

Launch row_launch(const JoinHiddenArgs& join) {
    return launch("join_hidden", kernels::JoinHiddenKernel{join}, {join.batch.shape.rows, 2}, row_threads,
                  4 * warp_lanes);
}

Launch row_launch(const CarryArgs& args) {
    return launch("carry", kernels::Carry{args}, {args.batch.shape.spans}, row_threads);
}

Launch row_launch(const ClearArgs& args) {
    return launch("clear", kernels::Clear{args.plain, args.width}, {args.batch.shape.rows}, row_threads);
}

Launch row_launch(const CopyColumnsArgs& args) {
    return launch("copy_columns", kernels::CopyColumns{args}, {args.batch.shape.rows}, row_threads);
}

Launch row_launch(const ConvertArgs& args) {
    return launch("convert", kernels::Convert{args}, {args.batch.shape.rows}, row_threads);
}

Launch row_launch(const GroupNormArgs& args) {
    return launch("group_norm", kernels::GroupNorm{args}, {args.batch.shape.rows, args.groups}, row_threads,
                  4 * warp_lanes);
}

Launch row_launch(const SoftCapArgs& args) {
    return launch("soft_cap", kernels::SoftCap{args}, args.grid(), row_threads);
}

}  // namespace

Launch row_kernel(const RowArgs& args) {
    return args.visit([&](const auto& typed) { return row_launch(typed); });
}

Launch head_norm(const Batch& batch, const float* residual, const RmsNorm& norm, float* hidden,
                 const InputRows& output) {
    return launch("head_norm", kernels::HeadNorm{batch, residual, norm, hidden, output}, {batch.shape.outputs},
                  row_threads, 4 * warp_lanes);
}

}  // namespace quern::gpu
