#include "backends/gpu/matvec_parts.h"

#include <span>

namespace quern::gpu {
namespace {

int32_t count_blocks(const Matvec& product, int32_t unit_channels = 0) {
    int32_t blocks = 0;
    // A gate's block takes the up matrix too.
    for (const PackedMatrix& matrix :
         std::span(product.matrices, product.ending == Matvec::Ending::store ? product.count : 1))
        blocks += ceil_div(matrix.rows, unit_channels > 0 ? unit_channels : lane_channels(matrix, product));
    return blocks;
}

/// They depend on the matrices alone. Where blocks are few, more splits keep enough loads in flight.
int32_t count_splits(const Matvec& product, const DeviceTraits& traits) {
    const int32_t columns = product.input.width;
    const bool roomy = traits.options[KernelFamily::gemv].tile_shape == 1;
    const int32_t least = columns <= 512 ? 16 : roomy ? 64 : 32;
    const bool few =
        count_blocks(product) * product.choices.taken() < (has_small_runs(product) ? 4 : 2) * traits.multiprocessors;
    return few && columns > 2048 ? 2 * least : least;
}

}  // namespace

OrderedMatvec::OrderedMatvec(const Matvec& product) : Matvec(product) {
    for (int32_t i = 0, channels = 0; i < count; channels += product.matrices[i++].rows) {
        const int32_t place = ending == Ending::activate ? i : count - 1 - i;
        matrices[place] = product.matrices[i];
        first_channels[place] = channels;
    }
}

double OrderedMatvec::bytes() const {
    double sum = 0;
    for (const PackedMatrix& matrix : std::span(matrices, count)) sum += static_cast<double>(matrix.bytes());
    return sum * jobs();
}

int32_t MatvecPart::blocks(int32_t unit_channels) const {
    return count_blocks(product, in_unit ? unit_channels : 0);
}

std::vector<MatvecPart> matvec_parts(const Matvec& product, const DeviceTraits& traits, bool has_unit) {
    const auto holds_floats = [](const PackedMatrix& matrix) { return is_float_type(matrix.type); };
    const bool separable = product.ending == Matvec::Ending::store ||
                           std::ranges::none_of(std::span(product.matrices, product.count), holds_floats);
    const bool uses_unit = has_unit && separable && product.rows_of_a_job() > most_lane_rows;
    std::vector<MatvecPart> parts;
    for (const bool in_unit : {false, true}) {
        MatvecPart part{OrderedMatvec(product), in_unit, count_splits(product, traits)};
        for (PackedMatrix& matrix : std::span(part.product.matrices, product.count)) {
            if (in_unit != (uses_unit && !holds_floats(matrix))) matrix.rows = 0;
        }
        if (part.blocks() > 0) parts.push_back(part);
    }
    return parts;
}

}  // namespace quern::gpu
