// A row and one of its choices are a pair. Pairs are sorted by expert, so each expert's weights are read once.

#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/cpu/operations.h"

namespace quern::cpu {
namespace {

/// Sorted pairs of one expert, which are multiplied together.
struct Group {
    int32_t expert;  ///< the shared one is the last
    int32_t first;
    int32_t rows;
};

/// The rows on one side of the experts' inner products: their inputs and outputs, or their hidden values.
enum class Side : uint8_t { outer, inner };

int32_t widest_inner(const op::Experts& op) {
    return std::max(op.routed.inner(), op.shared.inner());
}

class Mixture {
public:
    Mixture(const Context& context, const op::Experts& op)
        : context_(context),
          op_(op),
          choices_(context.device.at<op::Choice>(op.choices)),
          places_(context.rows.size() * (op.used + 1)) {
        std::vector<int32_t> next(op.count + 2);
        for_each_pair([&](int32_t /*pair*/, int32_t expert) { ++next[expert + 1]; });
        std::partial_sum(next.begin(), next.end(), next.begin());
        for (int32_t expert = 0; expert <= op.count; ++expert) {
            for (int32_t first = next[expert]; first < next[expert + 1]; first += group_rows)
                groups_.push_back({expert, first, std::min(group_rows, next[expert + 1] - first)});
        }
        rows_.resize(next.back());
        for_each_pair(
            [&](int32_t pair, int32_t expert) { rows_[places_[pair] = next[expert]++] = pair / (op.used + 1); });
        outer_ = reinterpret_cast<float*>(context.workspace);
        hidden_ = outer_ + rows_.size() * op.input.width;
        runs_ = reinterpret_cast<QuantisedRun*>(hidden_ + rows_.size() * widest_inner(op));
    }

    Work run() {
        const int32_t width = op_.input.width;
        quantise(Side::outer);
        for_each_tile(Side::outer, Side::inner,
                      [&](const op::FeedForward& mlp, const RowGroup& rows, int32_t tile, float* sums) {
                          activated_tile(context_, mlp.activation, mlp.gate, mlp.up, tile, rows, sums);
                      });
        quantise(Side::inner);
        for_each_tile(Side::inner, Side::outer,
                      [&](const op::FeedForward& mlp, const RowGroup& rows, int32_t tile, float* sums) {
                          linear_tile(context_, mlp.down, tile, rows, sums);
                      });
        join_residual(context_, op_.residual, width, [&](int32_t row, float* sums) { mix(row, sums); });

        Work work{"experts"};
        for (const Group& group : groups_) {
            const op::FeedForward& mlp = network(group);
            const uint64_t weights = uint64_t{1} * width * mlp.inner();
            for (const op::Linear* linear : {&mlp.gate, &mlp.up, &mlp.down}) {
                if (!linear->matrix.data) continue;
                work.bytes += static_cast<double>(stored_bytes(linear->matrix.type, weights));
                work.flops += 2.0 * group.rows * static_cast<double>(weights);
            }
        }
        return work;
    }

private:
    void for_each_pair(const auto& use) const {
        for (int32_t row = 0; row < context_.row_count(); ++row) {
            for (int32_t choice = op_.first_choice(); choice < op_.end_choice(); ++choice) {
                const int32_t pair = row * (op_.used + 1) + choice;
                if (choices_[pair].weight != 0) use(pair, choice == op_.used ? op_.count : choices_[pair].expert);
            }
        }
    }

    const op::FeedForward& network(const Group& group) const {
        return group.expert == op_.count ? op_.shared : op_.routed;
    }
    int32_t width_of(const Group& group, Side side) const {
        return side == Side::outer ? op_.input.width : network(group).inner();
    }
    /// Each pair has room for the widest row, and a group's rows lie together at the start of their room.
    int32_t room(Side side) const { return side == Side::outer ? op_.input.width : widest_inner(op_); }
    float* values_of(const Group& group, Side side) const {
        return (side == Side::outer ? outer_ : hidden_) + int64_t{group.first} * room(side);
    }
    QuantisedRun* runs_of(const Group& group, Side side) const {
        return runs_ + int64_t{group.first} * (room(side) / 32);
    }

    /// Outer rows are first gathered from the input.
    void quantise(Side side) const {
        context_.pool.run(static_cast<int32_t>(groups_.size()), [&](int32_t index, int32_t /*thread*/) {
            const Group& group = groups_[index];
            const int32_t columns = width_of(group, side);
            for (int32_t i = 0; i < group.rows; ++i) {
                float* row = values_of(group, side) + int64_t{i} * columns;
                if (side == Side::outer) std::copy_n(context_.row(op_.input, rows_[group.first + i]), columns, row);
                context_.kernels.quantise(row, columns, runs_of(group, side) + i, group.rows);
            }
        });
    }

    /// A task takes several tiles, which follow each other in memory, since one alone is too short to prefetch.
    /// `make` gets a tile's number among those of all experts.
    void for_each_tile(Side input, Side output, const auto& make) const {
        const int32_t together = ceil_div(4096, room(input));
        const int32_t tasks = ceil_div(room(output) / tile_rows, together);
        context_.pool.run(static_cast<int32_t>(groups_.size()) * tasks, [&](int32_t index, int32_t thread) {
            const Group& group = groups_[index / tasks];
            const RowGroup rows{values_of(group, input), runs_of(group, input), group.rows};
            const int32_t channels = width_of(group, output);
            const int32_t tiles = channels / tile_rows;
            const int32_t first = index % tasks * together;
            float* sums = context_.scratch_of(thread);
            for (int32_t tile = first; tile < std::min(tiles, first + together); ++tile) {
                make(network(group), rows, group.expert % op_.count * tiles + tile, sums);
                for (int64_t row = 0; row < group.rows; ++row)
                    std::copy_n(sums + row * tile_rows, tile_rows,
                                values_of(group, output) + row * channels + int64_t{tile} * tile_rows);
            }
        });
    }

    void mix(int32_t row, float* sums) const {
        const int32_t width = op_.input.width;
        for (int32_t choice = op_.first_choice(); choice < op_.end_choice(); ++choice) {
            const int32_t pair = row * (op_.used + 1) + choice;
            if (choices_[pair].weight == 0) continue;
            context_.kernels.add_scaled(sums, choices_[pair].weight, outer_ + int64_t{places_[pair]} * width, width);
        }
    }

    const Context& context_;
    const op::Experts& op_;
    const op::Choice* choices_;
    std::vector<int32_t> places_;  ///< of each pair
    std::vector<int32_t> rows_;    ///< at each place
    std::vector<Group> groups_;
    float* outer_;  ///< the inputs, and then the outputs
    float* hidden_;
    QuantisedRun* runs_;
};

}  // namespace

uint64_t experts_workspace(int32_t rows, const op::Experts& experts) {
    const int32_t pairs = rows * (experts.used + 1);
    return sizeof(float) * pairs * (experts.input.width + widest_inner(experts)) +
           product_workspace(pairs, std::max(experts.input.width, widest_inner(experts)));
}

Work compute(const Context& context, const op::Experts& experts) {
    return Mixture(context, experts).run();
}

}  // namespace quern::cpu
