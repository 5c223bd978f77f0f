#include "backends/gpu/int8_recording.h"

#include <algorithm>

namespace quern::gpu {
namespace {

/// Sums of 127 * 127 fit 31 bits up to this depth.
constexpr int32_t most_int8_depth = 131072;

template <class Rows>
Rows take_codes(Recording& recording, int32_t rows, int32_t width) {
    // A block of the GEMM may read this many rows of either operand.
    const uint64_t padded_rows = round_up(rows, Int8Weights::block_rows);
    const int32_t depth = round_up(width, int8_step_columns);
    auto* quads = recording.take<Words<4>>(padded_rows * depth / 16);
    return {quads, recording.take<float>(padded_rows), depth};
}

void record_weights(const Runtime& runtime, Recording& recording, const GemmProduct& product, const Int8Gemm& gemm,
                    const uint16_t* factors) {
    std::vector<Int8WeightArgs> all;
    int32_t first_channel = 0;
    for (const PackedMatrix& matrix : product.matrices) {
        Int8WeightArgs args{matrix, factors, gemm.weights};
        args.maxima = recording.take<float>(uint64_t{1} * args.slices() * matrix.rows);
        args.first_channel = first_channel;
        args.tile_apart = gemm.swiglu ? 2 * tile_rows : tile_rows;
        first_channel += gemm.swiglu ? tile_rows : matrix.rows;
        all.push_back(args);
    }
    for (const bool measures : {true, false}) {
        for (Int8WeightArgs& args : all) {
            args.measures = measures;
            Launch launch = runtime.weights().int8_weights(args, runtime.traits());
            launch.bytes = args.bytes();
            // The first to measure follows the rounding of the input, which it does not read either.
            launch.independent = measures || &args != all.data();
            recording.add(launch);
        }
    }
}

}  // namespace

bool allows_int8(const Runtime& runtime, const GemmProduct& product) {
    return runtime.traits().options.products == Products::int8 && product.input.width <= most_int8_depth &&
           product.groups.experts == 0 && !product.routes && !product.sensitive &&
           std::ranges::none_of(product.matrices, &PackedMatrix::on_host);
}

void record_int8_gemm(const Runtime& runtime, Recording& recording, const GemmProduct& product) {
    const int32_t rows = product.batch.shape.rows;
    const int32_t width = product.input.width;
    Int8Gemm gemm{product.batch.counts,
                  rows,
                  take_codes<Int8Input>(recording, rows, width),
                  take_codes<Int8Weights>(recording, product.channels(), width),
                  product.channels(),
                  product.next.values,
                  product.next.width,
                  product.activates() && product.activation.function == op::Activation::swiglu,
                  {product.activation.biases[0], product.activation.biases[1]}};
    const Int8InputArgs input{
        product.batch, product.input, {recording.take<uint16_t>(width), recording.take<uint16_t>(width)}, gemm.input};
    recording.add(recording.kernels.balance_columns(input));
    recording.launches.back().bytes = 2.0 * rows * width;
    recording.add(recording.kernels.int8_input(input));
    recording.launches.back().bytes = 3.0 * rows * width;
    record_weights(runtime, recording, product, gemm, input.balance.weights);

    OutputRows sums;
    if (!gemm.swiglu) {
        sums = product_sums(recording, product);
        gemm.output = reinterpret_cast<uint16_t*>(sums.values);
        gemm.output_stride = sums.stride;
    }
    recording.add(runtime.int8_gemm(gemm));
    recording.launches.back().flops = gemm.flops();
    if (!gemm.swiglu) finish_product(recording, product, sums);
}

}  // namespace quern::gpu
