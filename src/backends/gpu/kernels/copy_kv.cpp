// Converts the tiles that a batch's spans see to f16, each into the same page of an op::KvCopy.

#include "backends/gpu/attention_parts.h"
#include "backends/gpu/kernels/kv_tile.h"

namespace quern::gpu {
namespace kernels {

struct CopyKv {
    static constexpr int most_threads = 256;

    AttentionArgs attention;
    Words<4>* f16_pages;
    int blocks;

    QUERN_DEVICE int tile_runs() const { return page_tokens * attention.cache.head_size / 8; }

    QUERN_DEVICE void convert(TensorType type, const KvTileLayout& layout, const std::byte* tile,
                              Words<4>* converted) const {
        with_kv_type(type, [&](auto stored) {
            using Run = decltype(stored);
            QUERN_UNROLL_BY(2)
            for (int run = thread_index(); run < tile_runs(); run += most_threads)
                converted[run] = Run::template to_f16<PlainPairs>(Run::fetch(layout, tile, run, 0), run % 4);
        });
    }

    /// Spans that share a page write the same bytes to it.
    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const KvCache& cache = attention.cache;
        for (int index = 0; index < attention.batch.counts->spans; ++index) {
            const BatchSpan span = attention.batch.spans[index];
            for (int tile = block_y(); tile * page_tokens < span.past + span.rows; tile += blocks) {
                const std::byte* keys = key_tile(attention, span.slot, tile, block_x());
                Words<4>* converted =
                    f16_pages + (page_of(attention.batch, span.slot, tile) * cache.heads + block_x()) * 2 * tile_runs();
                convert(cache.key_type, attention.key_layout, keys, converted);
                convert(cache.value_type, attention.value_layout, keys + attention.key_layout.bytes,
                        converted + tile_runs());
            }
        }
    }
};

}  // namespace kernels

Launch copy_kv(const AttentionArgs& attention, std::byte* f16_pages, const DeviceTraits& traits) {
    const kernels::CopyKv kernel{attention, reinterpret_cast<Words<4>*>(f16_pages), kv_copy_blocks(attention, traits)};
    return launch("copy_kv", kernel, {attention.cache.heads, kernel.blocks}, kernels::CopyKv::most_threads);
}

}  // namespace quern::gpu
