#include "backends/gpu/expert_cache_args.h"
#include "backends/gpu/matvec_parts.h"
#include "backends/vulkan/constants.h"
#include "backends/vulkan/weight_format.h"

namespace quern::gpu {
namespace {

struct BlockShape {
    int32_t rows = 0;
    int32_t channels = 0;
    int32_t threads = 0;
};

/// Blocks of 8 rows are slower on an H100 and spill on an Arc. The last cache serves the other blocks' reads.
BlockShape lane_block(int32_t rows, int32_t splits) {
    return {rows <= 2 ? rows : most_lane_rows, tile_rows, 4 * splits};
}

/// The shader names a lane's eight sums one by one. With the A770's tiles, which are 32 deep in 8 lanes, it needs about
/// 190 registers, and that card has 128.
bool suits_gemv(const TileShape& tile, int32_t lanes) {
    return tile.rows * tile.columns == 8 * lanes && !(lanes == 8 && tile.depth == 32);
}

/// As matvec_tiles.glsl lays a block out. Narrow subgroups have few registers, so they take fewer sums.
BlockShape tile_block(const Adapter& adapter, int32_t rows, int32_t splits) {
    const TileShape& tile = *adapter.int8_tile;
    BlockShape block{rows <= 8 || adapter.lanes == 8 ? tile.rows : 16, std::max(adapter.lanes, 16)};
    const int32_t line_quads = tile.depth == 8 ? 5 : 3;
    const int32_t team_bytes = 16 * (line_quads + 1) * (block.channels + 2 * block.rows);
    const int32_t other_bytes = 4 * block.rows * (2 * block.channels + 2);
    const int32_t fitting = 8 * team_bytes + other_bytes <= adapter.shared_bytes() ? 8 : 4;
    block.threads = std::min(splits / (adapter.lanes == 8 ? 2 : 4), fitting) * adapter.lanes;
    return block;
}

Launch launch_part(const MatvecPart& part, const Adapter& adapter, bool small_runs) {
    const OrderedMatvec& product = part.product;
    const InputRows& input = product.input;
    const int32_t rows = product.rows_of_a_job();
    // Shared memory holds the sums of 16 subgroups, so narrow ones make fewer splits.
    const int32_t splits = part.splits * adapter.lanes / warp_lanes;
    const BlockShape block = part.in_unit ? tile_block(adapter, rows, splits) : lane_block(rows, splits);
    Variant variant{
        Shader::matvec,
        block.threads,
        {static_cast<int32_t>(product.ending), block.rows, input.width, product.output_stride, bits_of(input.epsilon)},
        part.in_unit};
    for (int32_t i = 0; i < op::max_joined_matrices; ++i) {
        variant.constants.insert(variant.constants.end(), {weight_format(product.matrices[i].type),
                                                           product.matrices[i].rows, product.first_channels[i]});
    }
    variant.constants.insert(variant.constants.end(),
                             {product.choices.used, product.choices.first, product.choices.taken(),
                              activation_constant(product.activation.function), !part.in_unit && rows % block.rows != 0,
                              splits, block.channels, adapter.fetches_ahead && (part.in_unit || !small_runs)});
    const bool activates = product.ending == Matvec::Ending::activate;
    const auto& biases = product.activation.biases;
    const PackedMatrix* matrices = product.matrices;
    const Arguments arguments(matrices[0].data, matrices[1].data, matrices[2].data, matrices[3].data, product.row_count,
                              input.values, input.runs, input.squares, activates ? biases[0] : product.output,
                              activates ? biases[1] : product.next_weight, product.next.values, product.next.runs,
                              product.next.squares, matrices[0].tables, product.choices.table);
    Launch result = launch(product.name(), variant, arguments,
                           {ceil_div(rows, block.rows), part.blocks(block.channels), product.jobs()});
    result.bytes = product.bytes();
    return result;
}

}  // namespace

std::vector<Launch> matvec(const Matvec& product, const DeviceTraits& traits) {
    const Adapter& adapter = *traits.adapter;
    const std::optional<TileShape>& tile = adapter.int8_tile;
    // On an H100, a tile that is half empty loses to lanes.
    const bool has_unit = traits.unit_for(KernelFamily::gemv) != MatrixUnit::none && tile &&
                          suits_gemv(*tile, adapter.lanes) && product.rows_of_a_job() > tile->rows / 2;
    std::vector<Launch> launches;
    if (product.fetches()) {
        launches.push_back(copy_experts(
            {.parts = {product.fetched}, .part_count = 1, .experts = product.jobs(), .missed = product.missed},
            traits));
    }
    for (const MatvecPart& part : matvec_parts(product, traits, has_unit)) {
        launches.push_back(launch_part(part, adapter, has_small_runs(product)));
        launches.back().independent = launches.size() > 1;
    }
    return launches;
}

}  // namespace quern::gpu
