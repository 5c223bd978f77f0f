#include "backends/gpu/packed_gemm.h"
#include "backends/vulkan/constants.h"
#include "device/host_tiles.h"
#include "formats/block_dispatch.h"

namespace quern::gpu {
namespace {

/// The fields that tables.glsl takes apart.
int32_t table_format(const tables::Format& format) {
    const auto number = [](auto field) { return static_cast<int32_t>(field); };
    const int32_t line = format.step == 1 ? 0 : format.step == 2 ? 1 : format.step == 0.5F ? 2 : 3;
    return number(format.codes) << 6 | number(format.values) << 9 | format.scales << 12 | number(format.factor) << 16 |
           number(format.factors == 2) << 18 | std::max(format.factor_bits - 1, 0) << 19 | line << 22 |
           number(format.signs) << 24 | format.high_bits << 27;
}

/// The fields that weights.glsl takes apart.
int32_t weight_format(TensorType type) {
    if (is_table_type(type)) return table_format(tables::format_of(type));
    if (is_float_type(type)) return type == TensorType::f32 ? 1 : type == TensorType::f16 ? 2 : 3;
    uint32_t format = 0;
    blocks::with_layout(type, [&]<class Layout>(Layout) {
        using Format = host_tiles::TileFormat<Layout>;
        constexpr blocks::Shape shape = Layout::shape;
        format = Format::code_bits << 2 | Format::factor_bits << 6 | shape.values / 32 << 10 |
                 32 / shape.group_values << 14 | Format::kinds << 16 |
                 (Format::code_bits == 8 ? 0 : shape.code_zero) << 18 | static_cast<uint32_t>(shape.scale_zero) << 24;
    });
    return static_cast<int32_t>(format);
}

Launch embed(const EmbedArgs& args) {
    const PackedMatrix& table = args.table;
    return launch("embed", {Shader::embed, 64, {weight_format(table.type), args.drafts != nullptr}},
                  Arguments(table.data, args.residual, args.batch.counts, args.batch.rows, args.drafts, table.tables,
                            table.columns),
                  {args.batch.shape.rows, ceil_div(table.columns / 32, 64)});
}

Launch matvec(const Matvec& product, const DeviceTraits& traits) {
    const MatvecOrder order(product);
    const InputRows& input = product.input;
    const int32_t wanted = product.rows_of_a_job();
    // Blocks of 8 rows are slower on an H100 and spill on an Arc. The last cache serves the other blocks' reads.
    const int32_t rows = wanted <= 2 ? wanted : 4;
    const int32_t blocks = order.blocks;
    Variant variant{
        Shader::matvec,
        matvec_threads(blocks * product.choices.taken(), input.width, traits),
        {static_cast<int32_t>(product.ending), rows, input.width, product.output_stride, bits_of(input.epsilon)}};
    for (int32_t i = 0; i < op::max_joined_matrices; ++i) {
        variant.constants.insert(variant.constants.end(), {weight_format(order.matrices[i].type),
                                                           order.matrices[i].rows, order.first_channels[i]});
    }
    variant.constants.insert(variant.constants.end(),
                             {product.choices.used, product.choices.first, product.choices.taken(),
                              activation_constant(product.activation.function), wanted % rows != 0});
    const bool activates = product.ending == Matvec::Ending::activate;
    const auto& biases = product.activation.biases;
    const Arguments arguments(order.matrices[0].data, order.matrices[1].data, order.matrices[2].data,
                              order.matrices[3].data, product.row_count, input.values, input.runs, input.squares,
                              activates ? biases[0] : product.output, activates ? biases[1] : product.next_weight,
                              product.next.values, product.next.runs, product.next.squares, order.matrices[0].tables,
                              product.choices.table);
    const Grid grid{ceil_div(wanted, rows), blocks, product.jobs()};
    // The count is for subgroups of 32, and shared memory holds the sums of 16 subgroups.
    variant.threads = variant.threads / warp_lanes * traits.lanes;
    Launch result = launch(product.name(), variant, arguments, grid);
    result.bytes = order.bytes;
    return result;
}

struct GemmShape {
    int32_t threads = 0;
    int32_t rows = 0;
    int32_t row_teams = 1;
    int32_t step = 0;  ///< columns in shared memory at once
    int32_t stages = 1;
    int32_t pool_quads = 0;
};

GemmShape gemm_shape(const Adapter& adapter, bool cooperative, int32_t rows, int32_t candidate) {
    const TileShape tile = tile_of(adapter, cooperative);
    GemmShape shape{.threads = 256, .rows = rows};
    // Subgroups with fewer lanes have fewer registers for sums, so more of them share a block.
    if (adapter.lanes < 32 && rows >= 8 * adapter.lanes) shape.threads = 32 * adapter.lanes;
    if (adapter.lanes == 32 && cooperative && candidate == 0) shape.threads = 128;
    const int32_t teams = shape.threads / adapter.lanes;
    // Each team's sums are about square, since that takes the fewest loads.
    const auto team_channels = [&](int32_t row_teams) { return gemm_channels * row_teams / teams; };
    while (team_channels(shape.row_teams) < tile.columns ||
           rows / (2 * shape.row_teams) >= std::max(tile.rows, team_channels(2 * shape.row_teams)))
        shape.row_teams *= 2;
    shape.rows = std::max(rows, shape.row_teams * tile.rows);

    const int32_t spare_quads = (adapter.shared_bytes() - 4 * shape.threads) / 16;
    const auto stage_quads = [&](int32_t step) { return (shape.rows + gemm_channels) * (step / 8 + 1); };
    // Subgroups of 8 lack the registers for a long step. On an H100, blocks of 64 rows gain by short ones.
    const bool short_steps = adapter.lanes == 8 || (shape.rows == 64 && shape.threads == 128);
    shape.step = short_steps || stage_quads(64) > spare_quads ? 32 : 64;
    shape.stages = shape.step == 32 && adapter.lanes == 32 && 2 * stage_quads(32) <= spare_quads ? 2 : 1;
    const int32_t band_quads = shape.row_teams * tile.rows * (gemm_channels / 4 + 1);
    shape.pool_quads = std::max(shape.stages * stage_quads(shape.step), band_quads);
    return shape;
}

Launch gemm(const PackedGemm& product, const DeviceTraits& traits) {
    const bool cooperative = traits.unit_for(KernelFamily::gemm) != MatrixUnit::none;
    const GemmMatrix* const matrices = product.matrices;
    std::vector<int32_t> constants{product.depth, product.output_stride, product.grouped()};
    std::array<int32_t, op::max_joined_matrices> ends{};
    int32_t end = matrices[0].first_channel;
    for (size_t i = 0; i < ends.size(); ++i) {
        constants.push_back(weight_format(matrices[matrices[i].weights.rows > 0 ? i : 0].weights.type));
        ends[i] = end += matrices[i].weights.rows;
    }
    const void* rows_table =
        product.grouped() ? static_cast<const void*>(product.groups.expert_blocks) : product.counts;
    const Arguments arguments(matrices[0].weights.data, matrices[1].weights.data, matrices[2].weights.data,
                              matrices[3].weights.data, matrices[0].weights.tables, product.input, product.row_scales,
                              product.output, rows_table, ends, matrices[0].first_channel, product.most_rows,
                              product.split_columns, product.groups.first_expert, product.groups.experts);
    const double work =
        (cooperative ? 2.0 : 16.0) * product.most_rows * (end - matrices[0].first_channel) * product.depth;
    const int32_t candidate = traits.options[KernelFamily::gemm].tile_shape;
    const GemmShape shape = gemm_shape(*traits.adapter, cooperative, product.block_rows, candidate);
    constants.insert(constants.begin(), {shape.rows, shape.row_teams, shape.step, shape.stages, shape.pool_quads});
    return launch(product.name(), {Shader::gemm, shape.threads, constants, cooperative}, arguments,
                  product.grid(shape.rows), work);
}

}  // namespace

WeightKernels host_tile_kernels() {
    return {embed, matvec, gemm};
}

Launch scale_rows(const Batch& batch, const InputRows& input, uint16_t* scaled, float* scales) {
    Launch result = launch("scale_rows", {Shader::gemm_ends, scale_rows_threads(input.width), {0, input.width}},
                           Arguments(batch.counts, input.values, scaled, scales), folded({batch.shape.rows}));
    result.bytes = 4.0 * batch.shape.rows * input.width;
    return result;
}

Launch add_splits(const Batch& batch, const uint16_t* parts, int32_t splits, const OutputRows& sums) {
    constexpr int32_t threads = 128;
    return launch("add_splits", {Shader::gemm_ends, threads, {splits, sums.stride}},
                  Arguments(batch.counts, parts, sums.values, nullptr, batch.shape.rows),
                  folded({batch.shape.rows, ceil_div(sums.stride / 8, threads)}));
}

}  // namespace quern::gpu
