#include "backends/gpu/packed_gemm.h"
#include "backends/vulkan/constants.h"
#include "backends/vulkan/gemm_shape.h"
#include "backends/vulkan/weight_format.h"

namespace quern::gpu {
namespace {

Launch embed(const EmbedArgs& args) {
    const PackedMatrix& table = args.table;
    return launch("embed", {Shader::embed, 64, {weight_format(table.type), args.drafts != nullptr}},
                  Arguments(table.data, args.residual, args.batch.counts, args.batch.rows, args.drafts, table.tables,
                            table.columns),
                  {args.batch.shape.rows, ceil_div(table.columns / 32, 64)});
}

Launch gemm(const PackedGemm& product, const DeviceTraits& traits) {
    const bool cooperative = traits.unit_for(KernelFamily::gemm) != MatrixUnit::none;
    const GemmMatrix* const matrices = product.matrices;
    std::vector<int32_t> constants{product.depth, product.body.stride, product.grouped()};
    std::array<int32_t, op::max_joined_matrices> ends{};
    int32_t end = matrices[0].first_channel;
    for (size_t i = 0; i < ends.size(); ++i) {
        constants.push_back(weight_format(matrices[matrices[i].weights.rows > 0 ? i : 0].weights.type));
        ends[i] = end += matrices[i].weights.rows;
    }
    const void* rows_table =
        product.grouped() ? static_cast<const void*>(product.groups.expert_blocks) : product.counts;
    const Arguments arguments(
        matrices[0].weights.data, matrices[1].weights.data, matrices[2].weights.data, matrices[3].weights.data,
        matrices[0].weights.tables, product.input, product.row_scales, product.body.sums, product.tail.sums, rows_table,
        ends, matrices[0].first_channel, product.most_rows, product.body.split_columns, product.tail.split_columns,
        product.body_blocks(), product.tail.first_channel, product.groups.first_expert, product.groups.experts);
    const double work =
        (cooperative ? 2.0 : 16.0) * product.most_rows * (end - matrices[0].first_channel) * product.depth;
    const int32_t candidate = traits.options[KernelFamily::gemm].tile_shape;
    const GemmShape shape = gemm_shape(*traits.adapter, tile_of(*traits.adapter, Shader::gemm, cooperative),
                                       cooperative, product.block_rows, candidate);
    constants.insert(constants.begin(), {shape.rows, shape.row_teams, shape.step, shape.stages, shape.pool_quads});
    return launch(product.name(), {Shader::gemm, shape.threads, constants, cooperative}, arguments,
                  product.grid(shape.rows), work);
}

}  // namespace

WeightKernels host_tile_kernels() {
    return {embed, matvec, gemm, int8_weights};
}

Launch scale_rows(const Batch& batch, const InputRows& input, uint16_t* scaled, float* scales) {
    Launch result = launch("scale_rows", {Shader::scale_rows, scale_rows_threads(input.width), {input.width}},
                           Arguments(batch.counts, input.values, scaled, scales), folded({batch.shape.rows}));
    result.bytes = 4.0 * batch.shape.rows * input.width;
    return result;
}

Launch add_splits(const AddSplitsArgs& args) {
    return launch("add_splits", {Shader::add_splits, args.threads},
                  Arguments(args.counts, args.body.sums, args.tail.sums, args.output, args.most_rows, args.body.stride,
                            args.first_channel(), args.tail.first_channel, args.body.splits, args.tail.splits),
                  folded(args.grid()));
}

}  // namespace quern::gpu
