#pragma once

#include "backends/gpu/kernels/kv_tile.h"
#include "backends/gpu/kernels/tiles.h"

/// Brings keys and values from the cache, through registers, into shared memory as f16.
namespace quern::gpu {

/// A rectangle in a tile of keys or of values.
struct KvPart {
    TensorType type;
    KvTileLayout layout;
    const std::byte* tile;
    int first_channel = 0;
    int first_token = 0;

    QUERN_DEVICE static KvPart of_keys(const AttentionArgs& attention, const std::byte* keys, int channel = 0,
                                       int token = 0) {
        return {attention.cache.key_type, attention.key_layout, keys, channel, token};
    }
    QUERN_DEVICE static KvPart of_values(const AttentionArgs& attention, const std::byte* keys, int channel = 0,
                                         int token = 0) {
        return {attention.cache.value_type, attention.value_layout, keys + attention.key_layout.bytes, channel, token};
    }
    /// For a type that has been through a unit's unhoisted_by.
    QUERN_DEVICE KvPart as(TensorType same) const { return {same, layout, tile, first_channel, first_token}; }
};

/// Where a gathered token lies.
struct TokenPlace {
    uint64_t offset;  ///< of its page's tile, from the part's
    unsigned token;   ///< in that tile
};

/// One thread's runs of a KvPart of `tokens` x `channels`, on their way from memory. Starting waits for nothing, so a
/// kernel can fetch one part while it uses another.
template <class Unit, int head_size, int channels, int threads, int tokens = page_tokens>
class KvFetch {
    using Pairs = typename Unit::Pairs;
    static constexpr int runs_in_row = channels / 8;
    static constexpr int count = tokens * runs_in_row / threads;
    static constexpr bool whole_rows = threads % runs_in_row == 0;
    /// To transpose, a thread takes stacks: the same run of four neighbouring tokens. Spare threads repeat others'
    /// work.
    static constexpr int all_stacks = tokens / 4 * runs_in_row;
    static constexpr int stacks = ceil_div(all_stacks, threads);

public:
    QUERN_DEVICE void start(const KvPart& part) {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        const unsigned first = first_run(part) + thread / runs_in_row * (head_size / 8) + thread % runs_in_row;
        with_kv_type(part.type, [&](auto run) {
            QUERN_UNROLL
            for (int i = 0; i < count; ++i) {
                runs_[i] = decltype(run)::fetch(part.layout, part.tile, first, i * threads * (head_size / channels));
                if (run.is_f32) end_scheduling_group();
            }
        });
    }

    /// Calls `store(token, run in the row, eight f16 values)`. Tokens from `present` on read as zeros.
    template <class Store>
    QUERN_DEVICE void convert(TensorType type, int present, Store store) const {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        const auto token_of = [&](int i) {
            return whole_rows ? i * (threads / runs_in_row) + thread / runs_in_row
                              : (i * threads + thread) / runs_in_row;
        };
        const auto run_of = [&](int i) { return (whole_rows ? thread : i * threads + thread) % runs_in_row; };
        with_kv_type(type, [&](auto run) {
            QUERN_UNROLL
            for (int i = 0; i < count; ++i)
                store(token_of(i), run_of(i), decltype(run)::template to_f16<Pairs>(runs_[i], thread % 4));
        });
        if (present >= tokens) return;
        QUERN_ROLLED
        for (int i = 0; i < count; ++i) {
            if (static_cast<int>(token_of(i)) >= present) store(token_of(i), run_of(i), Words<4>{});
        }
    }

    QUERN_DEVICE void start_transposed(const KvPart& part) {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        with_kv_type(part.type, [&](auto run) {
            QUERN_UNROLL
            for (int i = 0; i < 4 * stacks; ++i) {
                const Stack stack = stack_of(thread, i / 4);
                const unsigned first = first_run(part) + stack.token * (head_size / 8) + stack.run;
                runs_[i] = decltype(run)::fetch(part.layout, part.tile, first, i % 4 * (head_size / 8));
                if (run.is_f32) end_scheduling_group();
            }
        });
    }

    /// In place of `start` or `start_transposed`, for tokens that lie anywhere. `find(token)` gives a TokenPlace.
    template <bool transposed, class Find>
    QUERN_DEVICE void gather(const KvPart& part, Find find) {
        static_assert(whole_rows);
        const unsigned thread = Unit::unhoisted_thread() % threads;
        with_kv_type(part.type, [&](auto run) {
            QUERN_UNROLL
            for (int i = 0; i < (transposed ? 4 * stacks : count); ++i) {
                const Stack stack = transposed ? stack_of(thread, i / 4)
                                               : Stack{(i * threads + thread) / runs_in_row, thread % runs_in_row};
                const auto [offset, token] = find(stack.token + (transposed ? i % 4 : 0));
                runs_[i] = decltype(run)::fetch(part.layout, part.tile + offset,
                                                first_run(part) + token * (head_size / 8) + stack.run, 0);
                if (run.is_f32 || i % 4 == 3) end_scheduling_group();
            }
        });
    }

    /// After start_transposed. Each value goes to `shared.at(channel, token)`, and tokens from `present` on are zeros.
    template <class Shared>
    QUERN_DEVICE void convert_transposed(TensorType type, int present, Shared& shared) const {
        const unsigned thread = Unit::unhoisted_thread() % threads;
        with_kv_type(type, [&](auto run) {
            QUERN_UNROLL
            for (int i = 0; i < stacks; ++i) {
                const Stack stack = stack_of(thread, i);
                Words<4> rows[4];
                QUERN_UNROLL
                for (int row = 0; row < 4; ++row)
                    rows[row] = decltype(run)::template to_f16<Pairs>(runs_[4 * i + row], stack.run % 4);
                uint16_t* first = shared.at(8 * stack.run, stack.token);
                QUERN_UNROLL
                for (int channel = 0; channel < 8; ++channel) {
                    const auto pair = [&](int row) {
                        return Pairs::join(rows[row].at[channel / 2], rows[row + 1].at[channel / 2], channel % 2);
                    };
                    view<Words<2>>(first + channel * Shared::stride) = {{pair(0), pair(2)}};
                }
            }
        });
        if (present >= tokens) return;
        QUERN_ROLLED
        for (unsigned i = 0; i < 32 * stacks; ++i) {
            const Stack stack = stack_of(thread, i / 32);
            const unsigned token = stack.token + i % 4;
            if (static_cast<int>(token) >= present) *shared.at(8 * stack.run + i / 4 % 8, token) = 0;
        }
    }

private:
    struct Stack {
        unsigned token;
        unsigned run;
    };

    /// Eight neighbouring lanes write 32 neighbouring tokens.
    QUERN_DEVICE static Stack stack_of(unsigned thread, unsigned index) {
        const unsigned stack = (index * threads + thread) % all_stacks;
        return {stack / (8 * runs_in_row) * 32 + stack % 8 * 4, stack / 8 % runs_in_row};
    }

    QUERN_DEVICE static unsigned first_run(const KvPart& part) {
        return static_cast<unsigned>(part.first_token * head_size + part.first_channel) / 8;
    }

    Words<4> runs_[4 * stacks];
};

/// Keys past a sequence's end may stay garbage, since their scores are replaced.
template <class Fetch, class Shared>
QUERN_DEVICE void store_keys(const Fetch& fetched, TensorType type, Shared& shared) {
    fetched.convert(type, page_tokens, [&](unsigned token, unsigned run, const Words<4>& values) {
        store_words(shared.at(token, 8 * run), values);
    });
}

/// Values in shared memory. WMMA and DPAS could load a transposed tile only 16 bits at a time, so for them the values
/// are transposed as they are converted.
template <class Unit, int tokens, int channels>
struct SharedValues {
    static constexpr bool transposed = Unit::kind != MatrixUnit::mma && Unit::kind != MatrixUnit::none;

    SharedMatrix<Unit, transposed ? channels : tokens, transposed ? tokens : channels> matrix;

    template <class Fetch>
    QUERN_DEVICE static void start(Fetch& fetched, const KvPart& part) {
        if constexpr (transposed) {
            fetched.start_transposed(part);
        } else {
            fetched.start(part);
        }
    }

    template <class Fetch>
    QUERN_DEVICE void store(const Fetch& fetched, TensorType type, int present) {
        if constexpr (transposed) {
            fetched.convert_transposed(type, present, matrix);
        } else {
            fetched.convert(type, present, [&](unsigned token, unsigned run, const Words<4>& values) {
                store_words(matrix.at(token, 8 * run), values);
            });
        }
    }

    QUERN_DEVICE typename Unit::Right right(int token, int channel) {
        if constexpr (transposed) {
            return matrix.right(channel, token);
        } else {
            return Unit::load_right_transposed(matrix.at(token, channel), matrix.stride);
        }
    }
};

}  // namespace quern::gpu
