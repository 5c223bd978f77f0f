#pragma once

namespace quern {

/// How often a kind of draft has been right of late.
class Acceptance {
public:
    /// The prior counts as two observations.
    double rate(double prior) const { return (hits_ + 2 * prior) / (tries_ + 2); }

    void observe(bool hit) {
        fade(0.96);
        hits_ += hit ? 1 : 0;
        tries_ += 1;
    }

    /// Moves the rate towards its prior, so that what has been given up is tried again.
    void fade(double kept) {
        hits_ *= kept;
        tries_ *= kept;
    }

private:
    double hits_ = 0;
    double tries_ = 0;
};

}  // namespace quern
