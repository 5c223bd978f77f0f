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

Launch embed(const Embed& own) {
    const PackedMatrix& table = own.table;
    return launch("embed", {Shader::expand, 64, {weight_format(table.type), true, own.drafts != nullptr}},
                  Arguments(table.data, own.residual, own.batch.counts, own.batch.rows, own.drafts, table.tables,
                            table.rows, table.columns),
                  {own.batch.shape.rows, ceil_div(table.columns / 32, 64)});
}

Launch expand(const PackedMatrix& matrix, uint16_t* expanded) {
    Launch result =
        launch("expand", {Shader::expand, 64, {weight_format(matrix.type), false}},
               Arguments(matrix.data, expanded, nullptr, nullptr, nullptr, matrix.tables, matrix.rows, matrix.columns),
               {ceil_div(matrix.columns, 256), ceil_div(matrix.rows, 32)});
    result.bytes = static_cast<double>(matrix.bytes()) + 2.0 * matrix.rows * matrix.columns;
    return result;
}

Launch matvec(const Matvec& product, const DeviceTraits& traits) {
    const MatvecOrder order(product);
    const InputRows& input = product.input;
    const int32_t wanted = product.rows_of_a_job();
    const int32_t rows = wanted <= 2 ? wanted : wanted <= 4 ? 4 : 8;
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
                              activation_constant(product.activation.function)});
    const bool activates = product.ending == Matvec::Ending::activate;
    const auto& biases = product.activation.biases;
    const Arguments arguments(order.matrices[0].data, order.matrices[1].data, order.matrices[2].data,
                              order.matrices[3].data, product.row_count, input.values, input.runs, input.squares,
                              activates ? biases[0] : product.output, activates ? biases[1] : product.next_weight,
                              product.next.values, product.next.runs, product.next.squares, order.matrices[0].tables,
                              product.choices.table);
    const Grid grid{ceil_div(wanted, rows), blocks, product.jobs()};
    return {product.name(),
            [=](Queue& queue) {
                // The count is for subgroups of 32, and shared memory holds the sums of 16 subgroups.
                Variant own = variant;
                own.threads = variant.threads / warp_lanes * queue.adapter.lanes;
                queue.dispatch(own, arguments, grid);
            },
            order.bytes};
}

struct GemmShape {
    int32_t rows;
    int32_t channels;
    int32_t row_teams;
    int32_t teams;
};

/// Subgroups with fewer lanes have fewer registers for sums.
GemmShape gemm_shape(int32_t lanes, bool cooperative, int32_t candidate) {
    if (!cooperative)
        return lanes == 32 ? GemmShape{128, 64, 2, 8} : lanes == 16 ? GemmShape{64, 64, 2, 8} : GemmShape{32, 32, 2, 8};
    constexpr GemmShape shapes[][3]{{{64, 64, 2, 8}, {128, 64, 4, 16}, {64, 32, 2, 8}},
                                    {{128, 128, 4, 16}, {128, 64, 4, 8}, {128, 128, 2, 8}},
                                    {{128, 128, 2, 4}, {128, 256, 2, 8}, {128, 128, 2, 8}}};
    return shapes[lanes / 16][candidate];
}

}  // namespace

WeightKernels host_tile_kernels() {
    return {nullptr, embed, expand, matvec};
}

Launch gemm(const Gemm& product, const DeviceTraits& traits) {
    const bool cooperative = traits.unit_for(KernelFamily::wide_products) != MatrixUnit::none;
    const int32_t candidate = traits.options[KernelFamily::wide_products].tile_shape;
    const auto start = [=](Queue& queue) {
        const Adapter& adapter = queue.adapter;
        GemmShape shape = gemm_shape(adapter.lanes, cooperative, candidate);
        if (shape.channels > 128 && adapter.shared_bytes() < 40 * 1024) shape = {128, 64, 2, 4};
        const int32_t threads = shape.teams * adapter.lanes;
        const int32_t spare_quads = (adapter.shared_bytes() - 4 * threads) / 16;
        const int32_t lines = shape.rows + shape.channels;
        constexpr int32_t step = 32;
        const int32_t stage_quads = lines * (step / 8 + 1);
        const int32_t stages = 2 * stage_quads <= spare_quads ? 2 : 1;
        const int32_t band_quads = shape.row_teams * tile_of(adapter, cooperative).rows * (shape.channels / 4 + 1);
        const int32_t row_blocks = ceil_div(product.grouped() ? most_piece_rows : product.rows, shape.rows);
        const int32_t together = std::min(row_blocks, 2048 / shape.rows);
        queue.dispatch({Shader::gemm,
                        threads,
                        {shape.rows, shape.channels, shape.row_teams, step, stages,
                         std::max(stages * stage_quads, band_quads), product.grouped()},
                        cooperative},
                       Arguments(product.input, product.weights, product.output, product.row_scales,
                                 product.groups.pieces, product.rows, product.channels, product.depth,
                                 product.output_stride, product.groups.first_expert, product.groups.experts),
                       {together, ceil_div(product.channels, shape.channels),
                        product.grouped() ? product.groups.piece_count : ceil_div(row_blocks, together)});
        queue.work += product.flops() * (cooperative ? 1 : 8);
    };
    return {cooperative ? "gemm" : "gemm_plain", start, 0, product.flops()};
}

}  // namespace quern::gpu
