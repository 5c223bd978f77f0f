#include "models/model.h"

#include <algorithm>

#include "device/delta_state.h"

namespace quern {

int32_t Layer::projected_width() const {
    int32_t width = 0;
    for (const Matrix& matrix : projections) width += matrix.rows;
    return width;
}

double Layer::weight_count() const {
    const double networks = mixture ? 1 + mixture->route.router.used : 1;
    return (projected_width() + mixer_output.columns + 3 * networks * ffn.inner()) * mixer_output.rows;
}

int32_t Model::projected_width() const {
    int32_t width = 0;
    for (const Layer& layer : layers) width = std::max(width, layer.projected_width());
    return width;
}

int32_t Model::mixed_width() const {
    int32_t width = 0;
    for (const Layer& layer : layers) width = std::max({width, layer.mixer_output.columns, layer.ffn.inner()});
    return width;
}

int32_t Model::choices() const {
    const auto found = std::ranges::find_if(layers, [](const Layer& layer) { return layer.mixture.has_value(); });
    return found == layers.end() ? 0 : found->mixture->route.router.used + 1;
}

int32_t Model::delta_layers() const {
    return static_cast<int32_t>(layers.size() - caches().size());
}

uint64_t Model::state_bytes() const {
    uint64_t heads = 0;
    for (const Layer& layer : layers) {
        if (const auto* delta_net = std::get_if<op::DeltaNet>(&layer.mixer)) heads += delta_net->value_heads;
    }
    return heads * sizeof(DeltaHeadState);
}

std::vector<KvCache> Model::caches() const {
    std::vector<KvCache> all;
    for (const Layer& layer : layers) {
        if (const auto* attention = std::get_if<op::Attention>(&layer.mixer)) all.push_back(attention->cache);
    }
    return all;
}

}  // namespace quern
