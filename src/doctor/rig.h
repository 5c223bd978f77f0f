#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "device/device.h"

namespace quern::doctor {

/// Rows of results.
struct Table {
    std::string name;
    int32_t width = 0;
    std::vector<float> values;
    /// On the reference, if the values are a gated activation's: each one's gate, which multiplies its error too.
    std::vector<float> gates;
};

struct SpanCase {
    int32_t rows = 1;
    int32_t past = 0;
};

/// Builds and runs one segment on one device. Its random data depend on the order of the calls alone, and all memory
/// that is not given a value holds NaN.
class Rig {
public:
    explicit Rig(Device& device) : device_(device) {}
    Rig(const Rig&) = delete;
    Rig& operator=(const Rig&) = delete;
    ~Rig();

    /// Normal values that bf16 holds exactly, so that inputs lose nothing on any device.
    std::vector<float> random(size_t count, float spread = 1, float mean = 0);
    Address allocate(uint64_t bytes);
    Address upload(std::span<const std::byte> bytes);
    template <class T>
    Address upload(const std::vector<T>& values) {
        return upload(std::as_bytes(std::span(values)));
    }
    /// Bytes that are finite in any format, for timing. They are made far sooner than random ones.
    Address filler(uint64_t bytes);
    /// Every bit of its codes and group scales is random.
    Matrix matrix(TensorType type, int32_t rows, int32_t columns);
    Matrix loaded(Matrix matrix, std::span<const std::byte> stored);
    /// Whether matrices from now on stay on the host.
    bool keeps_on_host = false;
    /// The same, but in the device's layout, for `cache_experts`.
    bool keeps_for_cache = false;
    /// Gives these layers one cache, and fills it.
    void cache_experts(std::span<op::Experts* const> layers, int32_t slots_per_layer);
    /// A real model's epsilon is too small for a check to notice its absence.
    op::NormWeights norm(int32_t width) { return {upload(random(width, 0.2F, 1)), 0.1F}; }

    /// Span i has slot `spans.size() - 1 - i`, and pages in a shuffled order. The shape has `padding` more rows.
    void set_batch(RowKind kind, const std::vector<SpanCase>& spans, int32_t padding = 0,
                   std::vector<int32_t> outputs = {});
    /// Moves each span on past its rows, for another run with these row counts.
    void continue_batch(const std::vector<int32_t>& rows);
    int32_t rows() const { return static_cast<int32_t>(rows_.size()); }
    std::vector<BatchRow>& batch_rows() { return rows_; }
    std::vector<BatchSpan>& batch_spans() { return spans_; }
    int32_t pages() const { return pages_; }
    int32_t pages_per_slot() const { return pages_per_slot_; }
    /// The place of a row's token in its sequence.
    int32_t token_of(int32_t row) const {
        const BatchSpan& span = spans_[rows_[row].span];
        return span.past + row - span.first_row;
    }
    Device& device() { return device_; }
    /// Gives `cache` its pages, holding random keys and values for every span's past.
    void fill_cache(KvCache& cache);

    /// Rows of plain f32, padded to the shape.
    Address plain(int32_t width, const std::vector<float>& values = {});
    Activations activations(ActivationRole role, int32_t width);
    Activations packed(ActivationRole role, int32_t width, const std::vector<float>& values);
    void add(const Operation& operation) { operations_.push_back(operation); }
    /// Has the next run put these among the results.
    void watch(std::string name, Address plain, int32_t width, int32_t rows);
    void watch(std::string name, ActivationRole role, const Activations& activations);
    /// Its output.
    void watch(std::string name, const op::GateUp& gate_up);
    void run();
    /// Runs the operations several times instead, and returns the seconds that one run takes.
    double time();
    /// Has the device choose and compile the kernels, and runs none.
    void compile() { device_.discard(record()); }

    template <class T>
    std::vector<T> download(Address address, size_t count) {
        std::vector<T> values(count);
        device_.read(address, std::as_writable_bytes(std::span(values)));
        device_.wait(device_.fence());
        return values;
    }

    std::vector<Table> results;

private:
    struct Watch {
        std::string name;
        Address plain;
        int32_t width;
        int32_t rows;
        Address gates;
    };

    void lay_out_rows();
    Segment record();

    Device& device_;
    std::mt19937_64 generator_{1};
    std::vector<Buffer> buffers_;
    BatchShape shape_;
    std::vector<BatchSpan> spans_;
    std::vector<BatchRow> rows_;
    std::vector<int32_t> outputs_;
    std::vector<int32_t> page_tables_;
    int32_t pages_per_slot_ = 0;
    int32_t pages_ = 0;
    std::vector<Operation> operations_;
    std::vector<Watch> watches_;
};

/// Rounding to 8 significant bits, as bf16 does, or to a block of 8-bit integers, errs by at most 2^-7 / sqrt(3) of
/// the values' size, as a root mean square. Independent roundings add in squares.
double after_roundings(int count);

using Scenario = std::function<void(Rig&)>;

std::vector<Table> results_on(Device& device, const Scenario& scenario);

/// Each row must be within `tolerance` of the reference's in the Euclidean norm, and each value within six times its
/// share of that, plus its own rounding. A gate above its row's root mean square raises that share in proportion.
/// Whatever dominates a row hides the rest: give parts of unlike size tables of their own, and run a scenario that
/// plants outliers without them too.
struct Check {
    std::string name;
    Scenario scenario;
    double tolerance = 0;
};

Device& reference_device();

/// Empty if the device agrees with the reference.
std::string first_difference(Device& device, const Check& check);

/// The seconds that `start` takes on the device, once it is warm.
double seconds_for(Device& device, const std::function<void()>& start);

}  // namespace quern::doctor
