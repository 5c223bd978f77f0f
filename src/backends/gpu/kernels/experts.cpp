// What lies between the products of a mixture of experts.

#include "backends/gpu/kernels/norms.h"

namespace quern::gpu {
namespace kernels {

/// A block takes a row. Each expert counts those that beat it, which gives its rank.
struct Route {
    struct Shared {
        Floats<4> logits[op::max_experts / 4];
        op::Choice best[op::max_used_experts];
    };

    Batch batch;
    OutputRows logits;
    int used;
    op::Choice* choices;

    QUERN_DEVICE void operator()(std::byte* memory) const {
        const int row = block_x();
        if (row >= batch.counts->rows) return;
        auto& shared = view<Shared>(memory);
        const int experts = logits.width - 1;
        // A NaN becomes the least of all, so that the ranks stay distinct.
        for (int i = thread_index(); i < round_up(experts, 4); i += row_threads)
            shared.logits[i / 4].at[i % 4] =
                i < experts ? math::fmax(load_value(logits, row, i), -infinity) : -infinity;
        op::Choice* own = choices + row * (used + 1);
        if (thread_index() == 0) own[used] = {0, sigmoid(load_value(logits, row, experts))};
        sync_block();
        for (int i = thread_index(); i < experts; i += row_threads) {
            const float logit = shared.logits[i / 4].at[i % 4];
            int rank = 0;
            QUERN_UNROLL_BY(8)
            for (int first = 0; first < experts; first += 4) {
                const Floats<4> others = shared.logits[first / 4];
                QUERN_UNROLL
                for (int j = 0; j < 4; ++j)
                    rank += (first + j < i ? others.at[j] >= logit : others.at[j] > logit) ? 1 : 0;
            }
            if (rank < used) shared.best[rank] = {i, logit};
        }
        sync_block();
        if (warp_index() > 0) return;
        const op::Choice choice = shared.best[smaller(lane_index(), used - 1)];
        const float power = lane_index() < used ? exp_fast(choice.weight - shared.best[0].weight) : 0;
        const float total = sum_lanes(power);
        if (lane_index() < used) own[lane_index()] = {choice.expert, power / total};
    }
};

/// A block takes an expert. Its pieces start at number `start / most_piece_rows + expert`, which needs no sum over the
/// other experts and leaves a few empty.
struct SortPairs {
    using Shared = int[2][row_threads];

    SortedPairs pairs;

    QUERN_DEVICE void operator()(std::byte* memory) const {
        auto& counted = view<Shared>(memory);
        const int expert = block_x();
        const int stride = pairs.choices.used + 1;
        const int all = pairs.batch.counts->rows * stride;
        const auto expert_of = [&](int pair) {
            return pair % stride == stride - 1 ? pairs.experts : pairs.choices.table[pair].expert;
        };
        int earlier = 0;
        int own = 0;
        QUERN_UNROLL_BY(8)
        for (int pair = thread_index(); pair < all; pair += row_threads) {
            const int other = expert_of(pair);
            earlier += other < expert ? 1 : 0;
            own += other == expert ? 1 : 0;
        }
        counted[0][thread_index()] = earlier;
        counted[1][thread_index()] = own;
        sync_block();
        int start = 0;
        int count = 0;
        int place = 0;
        for (int i = 0; i < row_threads; ++i) {
            start += counted[0][i];
            count += counted[1][i];
            place += i < thread_index() ? counted[1][i] : 0;
        }
        QUERN_UNROLL_BY(8)
        for (int pair = thread_index(); pair < all; pair += row_threads) {
            if (expert_of(pair) == expert) pairs.places[pair] = start + place++;
        }
        const int first = start / most_piece_rows + expert;
        const int end =
            expert + 1 == pairs.experts ? pairs.piece_count() : (start + count) / most_piece_rows + expert + 1;
        for (int i = thread_index(); first + i < end; i += row_threads) {
            const int done = smaller(i * most_piece_rows, count);
            pairs.pieces[first + i] = {expert, start + done, smaller(count - done, most_piece_rows)};
        }
        if (expert + 1 == pairs.experts && thread_index() == 0) pairs.counts->rows = start + count;
    }
};

struct SpreadRows {
    SortedPairs pairs;
    InputRows input;
    uint16_t* spread;

    QUERN_DEVICE void operator()(std::byte* /*shared*/) const {
        const int row = block_x();
        if (row >= pairs.batch.counts->rows) return;
        const int32_t* places = pairs.places + row * (pairs.choices.used + 1);
        for (int column = 8 * thread_index(); column < input.width; column += row_step) {
            const Floats<4> values = view<Floats<4>>(input.values + int64_t{row} * input.width + column);
            for (int i = 0; i < pairs.choices.used; ++i)
                view<Floats<4>>(spread + int64_t{places[i]} * input.width + column) = values;
        }
    }
};

struct MixExperts {
    SortedPairs pairs;
    OutputRows outputs;
    float* residual;
    Norm norm;
    InputRows normed;

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int row = block_x();
        if (row >= pairs.batch.counts->rows) return;
        const Choices& choices = pairs.choices;
        add_then_norm(residual, row, outputs.width, true, norm, normed, shared, [&](int column) {
            Floats<8> sums{};
            QUERN_UNROLL_BY(9)
            for (int choice = choices.first; choice < choices.end; ++choice) {
                const int pair = row * (choices.used + 1) + choice;
                const int place = outputs.narrow           ? pair
                                  : choice == choices.used ? pairs.most_routed() + row
                                                           : pairs.places[pair];
                const Floats<8> values = load_values<8>(outputs, place, column);
                QUERN_UNROLL
                for (int i = 0; i < 8; ++i)
                    sums.at[i] = math::fma(choices.table[pair].weight, values.at[i], sums.at[i]);
            }
            return sums;
        });
    }
};

}  // namespace kernels

using kernels::row_threads;

Launch route(const Batch& batch, const OutputRows& logits, int32_t used, op::Choice* choices) {
    return launch("route", kernels::Route{batch, logits, used, choices}, {batch.shape.rows}, row_threads,
                  sizeof(kernels::Route::Shared));
}

Launch sort_pairs(const SortedPairs& pairs) {
    return launch("sort_pairs", kernels::SortPairs{pairs}, {pairs.experts}, row_threads,
                  sizeof(kernels::SortPairs::Shared));
}

Launch spread_rows(const SortedPairs& pairs, const InputRows& input, uint16_t* spread) {
    return launch("spread_rows", kernels::SpreadRows{pairs, input, spread}, {pairs.batch.shape.rows}, row_threads);
}

Launch mix_experts(const SortedPairs& pairs, const OutputRows& outputs, float* residual, const Norm& norm,
                   const InputRows& normed) {
    return launch("mix_experts", kernels::MixExperts{pairs, outputs, residual, norm, normed}, {pairs.batch.shape.rows},
                  row_threads, 4 * warp_lanes);
}

}  // namespace quern::gpu
