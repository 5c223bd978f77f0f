#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "device/batch.h"

namespace quern {

enum class DraftSource : uint8_t { context, network };

/// What one sequence could draft this round: for each draft, the chance that it and all before it are right.
struct DraftOffer {
    std::vector<double> from_context;
    std::vector<double> from_network;
};

struct DraftOrder {
    DraftSource source = DraftSource::context;
    int32_t count = 0;
};

/// Chooses the drafts that promise the most tokens a second, by the times that steps have really taken.
class DraftController {
public:
    struct Settings {
        int32_t most_rows = 0;
        int32_t least_drafts = 0;
        /// Whether the network makes all its drafts in one pass.
        bool in_one_pass = false;
        /// What one more row adds to a step, until that is measured. It errs low, so that more rows get tried.
        double row_cost = 0;
    };

    explicit DraftController(const Settings& settings) : settings_(settings) {}

    std::vector<DraftOrder> choose(std::span<const DraftOffer> offers) const;
    /// The time includes that of the network's passes.
    void record_round(int32_t rows, int32_t passes, double seconds);
    void record_draft_pass(double seconds);
    /// Timing the network's passes apart costs a wait for the device, so it is done only now and then.
    bool wants_draft_time() const { return draft_.seconds == 0 || round_ - draft_.round > 32; }

private:
    struct Timing {
        double seconds = 0;
        int64_t round = 0;
    };

    double step_seconds(int32_t rows) const;
    double draft_seconds(int32_t depth) const;
    bool is_fresh(const Timing& timing) const;
    void record(Timing& timing, double seconds) const;

    Settings settings_;
    std::array<Timing, max_generated_rows + 1> steps_;
    Timing draft_;
    int64_t round_ = 0;
};

}  // namespace quern
