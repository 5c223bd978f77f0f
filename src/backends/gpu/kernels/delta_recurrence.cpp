// DeltaNet token by token. A block keeps one value head's state in registers: eight lanes for two value channels.
// Each key and query that a lane loads from shared memory then serves twice.

#include "backends/gpu/kernels/delta.h"

namespace quern::gpu {
namespace kernels {

struct DeltaRecurrence {
    static constexpr bool starts_early = true;
    static constexpr int size = delta_head_size;
    static constexpr int most_threads = 4 * size;
    static constexpr bool needs_many_registers = true;
    static constexpr int pass_rows = most_threads / warp_lanes;

    struct Shared {
        float streams[pass_rows][3][size];  ///< q, k and v after the convolution; outputs replace the values
        float decays[pass_rows];
        float strengths[pass_rows];
        float length_factors[pass_rows][2];  ///< of q and k
    };

    DeltaNetArgs delta_net;
    int resident_blocks;

    /// A lane's 16 key channels of the state: for value channel `thread / 4`, and for the other one of that pair.
    using Memory = Floats<4>[2][4];

    QUERN_DEVICE static int first_key() { return thread_index() % 8 * 4; }
    QUERN_DEVICE static float* place_of(DeltaHeadState& state, int side, int j) {
        return &state.memory[(thread_index() / 4) ^ side][first_key() + 32 * j];
    }

    /// The product of the lane's own value channel with a vector over the key channels.
    QUERN_DEVICE static float recall(const Memory& memory, const Floats<4> (&vector)[4]) {
        float totals[2];
        QUERN_UNROLL
        for (int side = 0; side < 2; ++side) {
            float sums[2] = {};
            QUERN_UNROLL
            for (int i = 0; i < 16; ++i)
                sums[i % 2] = math::fma(memory[side][i / 4].at[i % 4], vector[i / 4].at[i % 4], sums[i % 2]);
            totals[side] = sums[0] + sums[1];
        }
        return sum_lanes<4>(totals[0] + shuffle_xor(totals[1], 4));
    }

    QUERN_DEVICE static void advance(Shared& shared, int row, Memory& memory) {
        Floats<4> query[4];
        Floats<4> key[4];
        QUERN_UNROLL
        for (int j = 0; j < 4; ++j) {
            key[j] = view<Floats<4>>(shared.streams[row][1] + first_key() + 32 * j);
            query[j] = view<Floats<4>>(shared.streams[row][0] + first_key() + 32 * j);
        }
        const float key_factor = shared.length_factors[row][1];
        const float decay = shared.decays[row];
        float& value = shared.streams[row][2][thread_index() / 4];
        const float update =
            shared.strengths[row] * key_factor * math::fma(-decay * key_factor, recall(memory, key), value);
        const float updates[2] = {update, shuffle_xor(update, 4)};
        QUERN_UNROLL
        for (int side = 0; side < 2; ++side) {
            QUERN_UNROLL
            for (int i = 0; i < 16; ++i) {
                float& kept = memory[side][i / 4].at[i % 4];
                kept = math::fma(updates[side], key[i / 4].at[i % 4], decay * kept);
            }
        }
        const float result = recall(memory, query) * shared.length_factors[row][0];
        sync_warp();
        if (thread_index() % 4 == 0) value = result;
    }

    /// A warp takes a row, and half of it each stream.
    QUERN_DEVICE static void find_length_factors(Shared& shared) {
        const int stream = lane_index() / 16;
        const Floats<8> values = view<Floats<8>>(shared.streams[warp_index()][stream] + lane_index() % 16 * 8);
        const float factor = length_factor(sum_lanes<16>(sum_of_squares(values)), stream);
        if (lane_index() % 16 == 0) shared.length_factors[warp_index()][stream] = factor;
    }

    /// A block fills its multiprocessor, so the memory would idle while it computes. It asks instead for the state of
    /// the block that will follow it there.
    QUERN_DEVICE void prefetch_later_state() const {
        const int later = block_y() * delta_net.value_heads + block_x() + resident_blocks;
        const int span = later / delta_net.value_heads;
        if (span >= delta_net.batch.counts->spans) return;
        const DeltaHeadState& state =
            state_of(delta_net, delta_net.batch.spans[span].slot, later % delta_net.value_heads);
        prefetch(&state.memory[thread_index() / 4][thread_index() % 4 * 32]);
    }

    QUERN_DEVICE void operator()(std::byte* shared_memory) const {
        run(shared_memory);
        // Whoever waits for this kernel must find the one before it finished too.
        await_dependencies();
    }

    QUERN_DEVICE void run(std::byte* shared_memory) const {
        if (block_y() >= delta_net.batch.counts->spans) return;
        const BatchSpan span = delta_net.batch.spans[block_y()];
        const int tokens = delta_net.replays ? span.kept() : span.rows;
        if (tokens == 0) return;
        const int head = block_x();
        auto& shared = view<Shared>(shared_memory);

        // No other kernel of a step touches this state, so it is read while the projection still runs.
        DeltaHeadState& state = state_of(delta_net, span.slot, head);
        Memory memory = {};
        QUERN_UNROLL
        for (int i = 0; i < 8; ++i) {
            if (span.past > 0) memory[i / 4][i % 4] = view<Floats<4>>(place_of(state, i / 4, i % 4));
        }
        const int stream = thread_index() / size;
        const int channel = thread_index() % size;
        const int column = conv_head(delta_net, head, smaller(stream, 2)) * size + channel;
        const Floats<4> taps = view<Floats<4>>(delta_net.conv + 4 * column);
        float history[3] = {};
        QUERN_UNROLL
        for (int age = 0; age < 3; ++age) {
            if (span.past > 0 && stream < 3) history[age] = state.history[age][stream][channel];
        }
        const Floats<4> weights = view<Floats<4>>(delta_net.norm.weight + 4 * lane_index());
        if (stream == 3 && channel < 2) prefetch((channel == 0 ? delta_net.decay_rate : delta_net.decay_bias) + head);
        prefetch_later_state();
        if (!delta_net.independent) await_dependencies();

        for (int done = 0; done < tokens;) {
            const int first = span.first_row + done;
            const int rows = rows_of_pass(span, done, pass_rows);
            Floats<4> gates{};
            if (warp_index() < rows)
                gates = load_values<4>(delta_net.input, first + warp_index(),
                                       gate_column(delta_net, head) + 4 * lane_index());
            if (stream < 3) {
                QUERN_UNROLL_BY(4)
                for (int row = 0; row < rows; ++row) {
                    const float now = load_value(delta_net.input, first + row, column);
                    shared.streams[row][stream][channel] = convolve(taps, history[0], history[1], history[2], now);
                    history[0] = history[1];
                    history[1] = history[2];
                    history[2] = now;
                }
            } else if (channel < rows) {
                const DeltaGates token_gates = DeltaGates::of(delta_net, first + channel, head);
                shared.decays[channel] = exp_fast(token_gates.log_decay);
                shared.strengths[channel] = token_gates.strength;
            }
            sync_block();
            if (warp_index() < rows) find_length_factors(shared);
            sync_block();
            for (int row = 0; row < rows; ++row) advance(shared, row, memory);
            sync_block();
            if (warp_index() < rows && !delta_net.replays) {
                const Floats<4> outputs = view<Floats<4>>(shared.streams[warp_index()][2] + 4 * lane_index());
                store_values(delta_net.output, first + warp_index(), head * size + 4 * lane_index(),
                             gated_norm(delta_net, outputs, gates, weights), true);
            }
            done += rows;
            if (done < tokens) sync_block();
            if (done != span.kept()) continue;
            QUERN_UNROLL
            for (int i = 0; i < 8; ++i) view<Floats<4>>(place_of(state, i / 4, i % 4)) = memory[i / 4][i % 4];
            QUERN_UNROLL
            for (int age = 0; age < 3; ++age) {
                if (stream < 3) state.history[age][stream][channel] = history[age];
            }
        }
    }
};

}  // namespace kernels

Launch delta_recurrence(const DeltaNetArgs& delta_net, const DeviceTraits& traits) {
    using Kernel = kernels::DeltaRecurrence;
    Launch result =
        launch(delta_net.replays ? "delta_replay" : "delta_recurrence", Kernel{delta_net, traits.multiprocessors},
               {delta_net.value_heads, delta_net.batch.shape.spans}, Kernel::most_threads, sizeof(Kernel::Shared));
    result.bytes = 2.0 * sizeof(DeltaHeadState) * delta_net.value_heads * delta_net.batch.shape.spans;
    result.independent = delta_net.independent;
    return result;
}

}  // namespace quern::gpu
