// Sampling without a sort. The first kernel adjusts the logits and finds the largest of each run of 256. The second
// then reads only the runs that can matter.

#include "backends/gpu/kernels/common.h"

namespace quern::gpu {
namespace kernels {

struct AdjustLogits {
    SampleArgs sample;

    QUERN_DEVICE float adjust(const SampleRequest& request, int token, float logit) const {
        if (request.mask >= 0) {
            const uint32_t word = sample.masks[int64_t{request.mask} * ceil_div(sample.vocabulary, 32) + token / 32];
            if ((word >> token % 32 & 1U) == 0) return -infinity;
        }
        const LogitAdjustment* found = sample.adjustments + request.first_adjustment;
        if (request.adjustments == 0) return logit;
        for (int count = request.adjustments; count > 1; count -= count / 2) {
            if (found[count / 2].token <= token) found += count / 2;
        }
        if (found->token != token) return logit;
        logit += found->bias;
        if (found->count <= 0) return logit;
        logit = logit > 0 ? logit / request.repeat_penalty : logit * request.repeat_penalty;
        return logit - static_cast<float>(found->count) * request.frequency_penalty - request.presence_penalty;
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int output = block_y();
        if (output >= sample.batch.counts->outputs) return;
        const int token = block_x() * logit_run + thread_index();
        float logit = -infinity;
        if (token < sample.vocabulary) {
            logit = sample.logits[int64_t{output} * sample.vocabulary + token];
            logit = logit < infinity ? adjust(sample.requests[output], token, logit) : infinity;
        }
        sample.adjusted[int64_t{output} * sample.runs() * logit_run + token] = logit;
        const float largest = max_block(logit, &view<float>(shared));
        if (thread_index() == 0) sample.maxima[output * sample.runs() + block_x()] = largest;
    }
};

struct SampleTokens {
    static constexpr int most_threads = 512;

    SampleArgs sample;

    /// One output's logits, from the runs that reach a floor.
    struct Search {
        const float* logits;
        const float* maxima;
        int runs;
        float* scratch;
        int* chosen;  ///< those runs, in order
        int chosen_count = 0;

        QUERN_DEVICE void choose_runs(float floor) {
            sync_block();
            // One warp keeps the order fixed, and with it the rounding of every sum.
            int count = 0;
            for (int first = 0; warp_index() == 0 && first < runs; first += 8 * warp_lanes) {
                const int lane_first = first + 8 * lane_index();
                uint32_t reaching = 0;
                int lane_count = 0;
                QUERN_UNROLL
                for (int i = 0; i < 8; ++i) {
                    const bool reaches =
                        lane_first + i < runs && maxima[lane_first + i] >= floor && maxima[lane_first + i] > -infinity;
                    reaching |= (reaches ? 1U : 0U) << i;
                    lane_count += reaches ? 1 : 0;
                }
                int through = lane_count;
                for (int distance = 1; distance < warp_lanes; distance *= 2) {
                    const int before = shuffle(through, larger(lane_index() - distance, 0));
                    if (lane_index() >= distance) through += before;
                }
                for (int i = 0, place = count + through - lane_count; i < 8; ++i) {
                    if ((reaching >> i & 1U) != 0) chosen[place++] = lane_first + i;
                }
                count += shuffle(through, warp_lanes - 1);
            }
            chosen_count = static_cast<int>(max_block(static_cast<float>(count), scratch));
        }

        template <class Use>
        QUERN_DEVICE void for_each(Use use) const {
            QUERN_UNROLL_BY(4)
            for (int i = thread_index(); i < chosen_count * logit_run / 4; i += most_threads) {
                const int token = chosen[i / (logit_run / 4)] * logit_run + i % (logit_run / 4) * 4;
                const Floats<4> values = view<Floats<4>>(logits + token);
                QUERN_UNROLL
                for (int j = 0; j < 4; ++j) use(token + j, values.at[j]);
            }
        }

        template <class Term>
        QUERN_DEVICE float sum(Term term) const {
            float total = 0;
            for_each([&](int /*token*/, float logit) { total += term(logit); });
            return sum_block(total, scratch);
        }

        /// The token with the largest score, and the lowest of equals.
        template <class Score>
        QUERN_DEVICE int best(Score score) const {
            float largest = -infinity;
            int winner = INT32_MAX;
            for_each([&](int token, float logit) {
                const float token_score = score(token, logit);
                if (token_score > largest) winner = token;
                largest = math::fmax(largest, token_score);
            });
            if (largest < max_block(largest, scratch)) winner = INT32_MAX;
            return reduce_block(winner, &view<int>(scratch), INT32_MAX, [](int a, int b) { return smaller(a, b); });
        }
    };

    /// The largest float that `count_reaching` gives at least `k` for, found bit by bit in their order. Once exactly k
    /// reach a value, it divides the logits as the k-th largest does.
    template <class Count>
    QUERN_DEVICE static float kth_largest(int k, Count count_reaching) {
        const auto value_of = [](uint32_t key) { return as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key); };
        uint32_t key = 0;
        for (int bit = 31; bit >= 0; --bit) {
            const float count = count_reaching(value_of(key | 1U << bit));
            if (count >= static_cast<float>(k)) key |= 1U << bit;
            if (count == static_cast<float>(k)) break;
        }
        return key < 0x00800000U ? -infinity : value_of(key);
    }

    QUERN_DEVICE static float top_k_floor(Search& search, int k) {
        // k runs reach the k-th largest maximum, so k logits do.
        search.choose_runs(k > search.runs ? -infinity : kth_largest(k, [&](float floor) {
            float count = 0;
            for (int run = thread_index(); run < search.runs; run += most_threads)
                count += search.maxima[run] >= floor ? 1 : 0;
            return sum_block(count, search.scratch);
        }));
        float thread_least = infinity;
        for (int i = thread_index(); i < search.chosen_count; i += most_threads)
            thread_least = math::fmin(thread_least, search.maxima[search.chosen[i]]);
        const float least = search.chosen_count >= k ? -max_block(-thread_least, search.scratch) : -infinity;
        const float floor = kth_largest(
            k, [&](float value) { return search.sum([&](float logit) { return logit >= value ? 1.0F : 0.0F; }); });
        return math::fmax(floor, least);
    }

    QUERN_DEVICE int sample_token(Search& search, const SampleRequest& request) const {
        float largest = -infinity;
        for (int run = thread_index(); run < search.runs; run += most_threads)
            largest = math::fmax(largest, search.maxima[run]);
        largest = max_block(largest, search.scratch);
        if (largest == infinity || largest == -infinity) return no_token;
        if (request.temperature == 0) {
            search.choose_runs(largest);
            return search.best([](int /*token*/, float logit) { return logit; });
        }

        const bool limited = request.top_k > 0 && request.top_k < sample.vocabulary;
        const float min_p_floor = request.min_p > 0 ? largest + math::log(request.min_p) : -infinity;
        if (!limited) search.choose_runs(request.top_p < 1 ? -infinity : min_p_floor);
        const float top_k = limited ? top_k_floor(search, request.top_k) : -infinity;
        const auto mass = [&](float logit) { return logit >= top_k ? exp_fast(logit - largest) : 0.0F; };
        const float allowed = request.top_p < 1 ? request.top_p * search.sum(mass) : infinity;
        const float floor = math::fmax(top_k, min_p_floor);
        // If top-p drops the winner, it drops all that are no likelier too, so sampling is repeated among the tokens
        // above them.
        for (float dropped = -infinity;;) {
            const int token = search.best([&](int candidate, float logit) {
                if (logit < floor || logit <= dropped) return -infinity;
                return (logit - largest) / request.temperature -
                       math::log(-math::log(uniform_noise(request.seed, request.position, candidate)));
            });
            dropped = search.logits[token];
            if (request.top_p >= 1 || dropped == largest) return token;
            if (search.sum([&](float logit) { return logit > dropped ? mass(logit) : 0.0F; }) < allowed) return token;
        }
    }

    QUERN_DEVICE void operator()(std::byte* shared) const {
        const int output = block_x();
        if (output >= sample.batch.counts->outputs) return;
        Search search{sample.adjusted + int64_t{output} * sample.runs() * logit_run,
                      sample.maxima + output * sample.runs(), sample.runs(), &view<float>(shared),
                      &view<int>(shared) + warp_lanes};
        const SampleRequest request = sample.requests[output];
        const int token = sample_token(search, request);
        if (thread_index() == 0) sample.tokens[output] = token;
    }
};

}  // namespace kernels

Launch adjust_logits(const SampleArgs& sample) {
    return launch("adjust_logits", kernels::AdjustLogits{sample}, {sample.runs(), sample.batch.shape.outputs},
                  logit_run, 4 * warp_lanes);
}

Launch sample_tokens(const SampleArgs& sample) {
    return launch("draw_tokens", kernels::SampleTokens{sample}, {sample.batch.shape.outputs},
                  kernels::SampleTokens::most_threads, 4 * (warp_lanes + sample.runs()));
}

}  // namespace quern::gpu
