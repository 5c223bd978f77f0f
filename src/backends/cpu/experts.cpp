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
        wide_ = reinterpret_cast<float*>(context.workspace);
        hidden_ = wide_ + rows_.size() * op.input.width;
        runs_ = reinterpret_cast<QuantisedRun*>(hidden_ + rows_.size() * op.inner());
    }

    Work run() {
        const int32_t width = op_.input.width;
        quantise(wide_, width, true);
        for_each_tile(wide_, width, hidden_, op_.inner(),
                      [&](const Group& group, const RowGroup& rows, int32_t tile, float* gates) {
                          float* ups = gates + ptrdiff_t{group_rows} * tile_rows;
                          multiply(&op::FeedForward::gate, group, rows, tile, gates);
                          multiply(&op::FeedForward::up, group, rows, tile, ups);
                          context_.kernels.swiglu(gates, ups, rows.rows * tile_rows);
                      });
        quantise(hidden_, op_.inner(), false);
        for_each_tile(hidden_, op_.inner(), wide_, width,
                      [&](const Group& group, const RowGroup& rows, int32_t tile, float* sums) {
                          multiply(&op::FeedForward::down, group, rows, tile, sums);
                      });
        context_.pool.run(context_.row_count(), [&](int32_t row, int32_t /*thread*/) { mix(row); });

        Work work{"experts", 0, 6.0 * static_cast<double>(rows_.size()) * width * op_.inner()};
        for (const Group& group : groups_) {
            const op::FeedForward& own = network(group);
            for (const Matrix* matrix : {&own.gate, &own.up, &own.down})
                work.bytes += static_cast<double>(stored_bytes(matrix->type, uint64_t{1} * width * op_.inner()));
        }
        return work;
    }

private:
    void for_each_pair(const auto& use) const {
        for (int32_t row = 0; row < context_.row_count(); ++row) {
            for (int32_t choice = op_.first_choice(); choice < op_.end_choice(); ++choice) {
                const int32_t pair = row * (op_.used + 1) + choice;
                use(pair, choice == op_.used ? op_.count : choices_[pair].expert);
            }
        }
    }

    const op::FeedForward& network(const Group& group) const {
        return group.expert == op_.count ? op_.shared : op_.routed;
    }
    QuantisedRun* runs_of(const Group& group, int32_t columns) const {
        return runs_ + int64_t{group.first} * (columns / 32);
    }

    void quantise(float* values, int32_t columns, bool from_input) const {
        context_.pool.run(static_cast<int32_t>(groups_.size()), [&](int32_t index, int32_t /*thread*/) {
            const Group& group = groups_[index];
            for (int32_t i = 0; i < group.rows; ++i) {
                float* row = values + int64_t{group.first + i} * columns;
                if (from_input) std::copy_n(context_.row(op_.input, rows_[group.first + i]), columns, row);
                context_.kernels.quantise(row, columns, runs_of(group, columns) + i, group.rows);
            }
        });
    }

    void multiply(Matrix op::FeedForward::*which, const Group& group, const RowGroup& rows, int32_t tile,
                  float* sums) const {
        const PackedMatrix matrix = context_.packed(network(group).*which);
        context_.kernels.multiply(matrix, group.expert % op_.count * (matrix.tiles() / op_.count) + tile, rows, sums);
    }

    /// A task takes several tiles, which follow each other in memory, since one alone is too short to prefetch.
    void for_each_tile(const float* input, int32_t columns, float* output, int32_t channels, const auto& make) const {
        const int32_t tiles = channels / tile_rows;
        const int32_t together = ceil_div(4096, columns);
        const int32_t tasks = ceil_div(tiles, together);
        context_.pool.run(static_cast<int32_t>(groups_.size()) * tasks, [&](int32_t index, int32_t thread) {
            const Group& group = groups_[index / tasks];
            float* sums = context_.scratch_of(thread);
            for (int32_t tile = index % tasks * together; tile < std::min(tiles, (index % tasks + 1) * together);
                 ++tile) {
                make(group, RowGroup{input + int64_t{group.first} * columns, runs_of(group, columns), group.rows}, tile,
                     sums);
                for (int64_t row = 0; row < group.rows; ++row)
                    std::copy_n(sums + row * tile_rows, tile_rows,
                                output + (group.first + row) * channels + int64_t{tile} * tile_rows);
            }
        });
    }

    void mix(int32_t row) const {
        const int32_t width = op_.input.width;
        float* residual = context_.row({op_.residual, width}, row);
        for (int32_t choice = op_.first_choice(); choice < op_.end_choice(); ++choice) {
            const int32_t pair = row * (op_.used + 1) + choice;
            context_.kernels.add_scaled(residual, choices_[pair].weight, wide_ + int64_t{places_[pair]} * width, width);
        }
    }

    const Context& context_;
    const op::Experts& op_;
    const op::Choice* choices_;
    std::vector<int32_t> places_;  ///< of each pair
    std::vector<int32_t> rows_;    ///< at each place
    std::vector<Group> groups_;
    float* wide_;  ///< the inputs, and then the outputs
    float* hidden_;
    QuantisedRun* runs_;
};

}  // namespace

uint64_t experts_workspace(int32_t rows, const op::Experts& experts) {
    const int32_t pairs = rows * (experts.used + 1);
    return sizeof(float) * pairs * (experts.input.width + experts.inner()) +
           product_workspace(pairs, std::max(experts.input.width, experts.inner()));
}

Work compute(const Context& context, const op::Experts& experts) {
    const Work work = Mixture(context, experts).run();
    if (experts.next_norm.weight) compute(context, op::Norm{experts.residual, experts.next_norm, experts.normed});
    return work;
}

}  // namespace quern::cpu
