#pragma once

#include <cstdint>

#include "device/kv_layout.h"
#include "device/operation_parts.h"

/// Attention, and the indexer that chooses its blocks. The conventions of device/operations.h hold here too.
namespace quern::op {

/// Pair j of a head's first `channels` values turns by position[component of j] * frequencies[j], an f32 product:
/// (a, b) becomes magnitude (a cos - b sin, a sin + b cos). Without channels, nothing turns.
struct Rope {
    Address frequencies;  ///< [channels / 2]
    int32_t channels = 0;
    /// Pair j is channels (2j, 2j + 1) if set, else (j, j + channels / 2).
    bool adjacent_pairs = false;
    /// Pair j uses component j % 3 while j < 3 * sections[j % 3], and component 0 otherwise.
    int32_t sections[3] = {};
    float magnitude = 1;
};

/// What follows the query heads in a row of Attention's input.
enum class KvSource : int32_t {
    keys_and_values,  ///< the key heads, and then the value heads
    keys,             ///< the key heads, from which the values start too
    cache,            ///< nothing: an earlier operation has stored this batch's keys and values
};

/// How many heads of the input that is, for each KV head.
constexpr int32_t inputs_per_kv_head(KvSource source) {
    return source == KvSource::keys_and_values ? 2 : source == KvSource::keys ? 1 : 0;
}

// Sparse attention sees whole blocks of tokens, which an indexer with small heads of its own chooses.

inline constexpr int32_t block_tokens = 4;
inline constexpr int32_t page_blocks = page_tokens / block_tokens;
inline constexpr int32_t index_heads = 4;
inline constexpr int32_t index_head_size = 128;

/// For each row: at most `count` of the complete blocks up to its token, in ascending order, and then the number of the
/// block after the last complete one, which may have no token yet.
struct Selection {
    static constexpr int32_t most_blocks = 1024;
    /// Attention has kernels for heads of this size alone, and for at most so many queries of one KV head.
    static constexpr int32_t head_size = 256;
    static constexpr int32_t largest_group = 16;

    Address blocks;  ///< int32_t[rows][count + 1]
    int32_t count = 0;

    static constexpr int32_t complete_blocks(int32_t token) { return (token + 1) / block_tokens; }
    /// How many tokens the row of this token sees.
    constexpr int32_t tokens_seen_by(int32_t token) const {
        return block_tokens * (complete_blocks(token) < count ? complete_blocks(token) : count) +
               (token + 1) % block_tokens;
    }
    /// Into how many parts of whole tiles any row's tokens can be cut, once it leaves some out.
    constexpr int32_t most_splits() const { return count < page_blocks ? 1 : count / page_blocks; }
};

/// Room for all of a cache's pages in f16. Each block of queries converts the quantised tiles that it reads, so for a
/// long prompt a GPU may convert them into this first, once for all. That changes no bit, and nothing here is kept.
struct KvCopy {
    Address pages;
    /// Of one KV head, in an average span. From here the copy pays on every back end, and some take it earlier.
    int32_t least_queries = 3072;

    static constexpr KvCache shape_for(KvCache cache) {
        cache.key_type = cache.value_type = TensorType::f16;
        return cache;
    }
};

/// Causal attention over the paged cache, which it extends.
///
/// A row of `input` is the query heads, and then what `kv_source` says. If `gated`, each query head is followed by as
/// many gate values, or with `gates_last` all those end the row. `bias` is added to the whole row. Queries and keys get
/// N per head, where a weight is present, and then RoPE. Values get N without weights if value_epsilon > 0. Keys and
/// values are stored (rotated, if quantised), and every row, new or old, is read back from the cache. Query head h uses
/// KV head h / (heads / cache.heads).
///
/// score = scale q.k, then soft_cap tanh(score / soft_cap) if soft_cap > 0. Token i sees tokens j <= i, or with
/// `sees_whole_span` all up to its span's end, and only those with i - j < window if window > 0. A head's sink joins
/// the softmax as one more score, whose value is zero. output = softmax(scores) values, times sigmoid(gate) if gated.
/// Queries, keys and values are within f16's range. With no query heads, it only extends the cache.
///
/// With a selection, token i sees only those j <= i that lie in its row's blocks. It then has no window.
struct Attention {
    Activations input;  ///< output role
    Address bias;       ///< optional, [input.width]
    int32_t heads = 0;
    bool gated = false;
    NormWeights query_norm;  ///< optional, [head_size]
    NormWeights key_norm;    ///< optional, [head_size]
    Rope rope;
    KvCache cache;
    float scale = 0;
    float soft_cap = 0;
    int32_t window = 0;
    bool sees_whole_span = false;
    Address sinks;       ///< optional, [heads]
    Activations output;  ///< input role, heads * head_size wide
    KvSource kv_source = KvSource::keys_and_values;
    float value_epsilon = 0;
    bool gates_last = false;
    Selection selection;  ///< optional
    KvCopy f16_copy;      ///< optional, but not with a window or a selection

    /// Where each kind of head lies in a row of the input, counted in heads. Query h is at h * query_step, and its gate
    /// as far past first_gate.
    struct Slots {
        int32_t query_step = 1;
        int32_t first_key = 0;
        int32_t first_value = 0;
        int32_t first_gate = 0;
        int32_t count = 0;
    };

    constexpr Slots slots() const {
        const int32_t step = gated && !gates_last ? 2 : 1;
        const int32_t first_key = step * heads;
        const int32_t kv_end = first_key + inputs_per_kv_head(kv_source) * cache.heads;
        return {step, first_key, kv_end - cache.heads, gates_last ? kv_end : 1, kv_end + (gates_last ? heads : 0)};
    }
    constexpr bool stores() const { return kv_source != KvSource::cache; }
};

/// An entry of SelectBlocks' ring.
struct alignas(16) IndexEntry {
    float key[index_head_size];
    int32_t position[3];
};

/// Chooses the blocks that each row attends to, and extends the cache of the blocks' keys.
///
/// A row of `input` is index_heads queries and one key. A query gets N and RoPE. A block's key is the mean of its
/// tokens' keys, after N and the RoPE of its first token. A block scores the sum of max(query.key, 0) over the queries,
/// and a row takes the best: of equals, the earlier. With a count of 0 it only extends the cache.
struct SelectBlocks {
    static constexpr int32_t input_width = (index_heads + 1) * index_head_size;
    static constexpr uint64_t page_bytes = sizeof(uint16_t) * index_head_size * page_blocks;
    static constexpr int32_t scored_rows = 256;

    Activations input;  ///< output role
    NormWeights query_norm;
    NormWeights key_norm;
    Rope rope;            ///< without adjacent pairs
    Address pages;        ///< each has its blocks' keys in f16, as [channel][block]
    Address page_tables;  ///< optional, as in KvCache
    TokenRing ring;       ///< of IndexEntry
    /// [min(rows, scored_rows)][pages_per_slot * page_blocks]. A row that has more complete blocks than it takes leaves
    /// their scores in line row % scored_rows.
    Address scores;
    Selection selection;
};

}  // namespace quern::op
