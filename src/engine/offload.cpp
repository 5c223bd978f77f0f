#include "engine/offload.h"

#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "base/system.h"
#include "base/units.h"
#include "device/loader.h"

namespace quern {
namespace {

int32_t most_cpu_rows(const Networks& networks, const Capacity& capacity) {
    if (!networks.offloads) return 0;
    // Each expert meets only a few rows, so those gain from streaming later.
    const int32_t before_streaming = networks.model.choices() > 0 ? 255 : max_generated_rows;
    return std::max(before_streaming, networks.maps_weights ? capacity.prompt_rows : 0);
}

int32_t most_divided_rows(const Networks& networks, const Capacity& capacity) {
    return networks.divides_experts ? std::min(most_assisted_rows, capacity.prompt_rows) : 0;
}

uint64_t divided_sum_bytes(const Networks& networks, const Capacity& capacity) {
    return round_up(sizeof(float) * most_divided_rows(networks, capacity) * networks.model.width(), address_alignment);
}

/// Of the rows that go to the CPU, or come back.
uint64_t passed_bytes(const Networks& networks, const Capacity& capacity) {
    const Model& model = networks.model;
    const uint64_t bytes = sizeof(float) * most_cpu_rows(networks, capacity) *
                           std::max({model.width(), model.projected_width(), model.mixed_width()});
    return std::max(round_up(bytes, address_alignment), divided_sum_bytes(networks, capacity));
}

}  // namespace

/// Sorts a pass's operations into the GPU's and the CPU's. `finish` gets each stage's.
class Offload::Splitter {
public:
    using Finish = std::function<void(Stage, const Pass& on_gpu, const Pass& on_cpu, const Pass& beside_cpu)>;

    Splitter(const Offload& owner, const BatchShape& shape, Finish finish)
        : owner_(owner), shape_(shape), finish_(std::move(finish)) {}

    void split(std::span<const Operation> operations) {
        for (const Operation& operation : operations) operation.visit([&](const auto& typed) { add(typed); });
        finish_({}, pending_, {}, {});
    }

private:
    template <class Kind>
    void add(const Kind& op) {
        pending_.emplace_back(op);
    }

    void add(const op::Project& op) {
        if (!is_for_cpu(op.matrices[0])) return add<op::Project>(op);
        op::Project product{input(op.input), {}, op.count, {owner_.output_, op.output.width}};
        for (int32_t i = 0; i < op.count; ++i) product.matrices[i] = on_cpu(op.matrices[i]);
        visit_cpu(op.input, op.output.width, {product});
        add(op::Pack{owner_.exchange_, ActivationRole::output, op.output});
    }

    void add(const op::GateUp& op) {
        if (!is_for_cpu(op.up.matrix)) return add<op::GateUp>(op);
        const Activations output{owner_.output_, op.output.width};
        visit_cpu(op.input, output.width,
                  {op::GateUp{input(op.input), on_cpu(op.gate), on_cpu(op.up), output, op.activation}});
        add(op::Pack{owner_.exchange_, ActivationRole::input, op.output});
    }

    void add(const op::ProjectAdd& op) {
        if (!is_for_cpu(op.linear.matrix)) return add<op::ProjectAdd>(op);
        const int32_t width = op.linear.matrix.rows;
        visit_cpu(
            op.input, width,
            {op::Clear{owner_.output_, width}, op::ProjectAdd{input(op.input), on_cpu(op.linear), {owner_.output_}}});
        add_returned(op.residual, width);
    }

    void add(const op::Experts& op) {
        if (divides(op)) return add_divided(op);
        if (!is_for_cpu(op.routed.down.matrix)) return add<op::Experts>(op);
        const int32_t width = op.input.width;
        const auto add_shared_to = [&](Address sums) {
            if (op.shared.present()) add<op::Experts>({op.input, op.choices, op.count, op.used, {}, op.shared, {sums}});
        };
        // A post-norm takes the sum of all experts, so the shared one then joins the CPU's result first.
        if (!op.residual.post_norm.weight) add_shared_to(op.residual.stream);
        visit_cpu(op.input, width, routed_on_cpu(op), {.choices = op.choices, .choice_count = op.used + 1});
        if (op.residual.post_norm.weight) add_shared_to(owner_.exchange_);
        add_returned(op.residual, width);
    }

    bool is_for_cpu(const Matrix& matrix) const { return matrix.on_host && shape_.rows <= owner_.most_rows_; }

    bool divides(const op::Experts& op) const {
        return owner_.assist_ && owner_.assist_->divides(op, shape_, is_for_cpu(op.routed.down.matrix));
    }

    void add_divided(const op::Experts& op) {
        const int32_t width = op.input.width;
        const op::Residual into_sums{.stream = owner_.gpu_sums_, .normed = {.width = width}};
        op::Experts on_gpu = op;
        on_gpu.residual = into_sums;
        on_gpu.chosen = owner_.gpu_chosen_;
        visit_cpu(op.input, width, routed_on_cpu(op),
                  {.choices = op.choices, .choice_count = op.used + 1, .divided_experts = op.count},
                  {op::Clear{owner_.gpu_sums_, width}, on_gpu});
        add_returned(into_sums, width);
        op::Residual residual = op.residual;
        residual.normed.width = width;
        add(op::Norm{residual, owner_.gpu_sums_});
    }

    Pass routed_on_cpu(const op::Experts& op) const {
        const op::FeedForward routed{on_cpu(op.routed.gate), on_cpu(op.routed.up), on_cpu(op.routed.down),
                                     op.routed.activation};
        return {op::Clear{owner_.output_, op.input.width},
                op::Experts{input(op.input), owner_.choices_, op.count, op.used, routed, {}, {owner_.output_}}};
    }

    /// What the CPU returned joins the residual stream.
    void add_returned(op::Residual residual, int32_t width) {
        residual.normed.width = width;
        add(op::Norm{residual, owner_.exchange_});
    }

    Activations input(const Activations& on_gpu) const { return {owner_.input_, on_gpu.width}; }

    Address on_cpu(Address shared) const {
        return shared ? Address{owner_.on_cpu_.at(shared.buffer), shared.offset} : Address{};
    }

    Matrix on_cpu(Matrix matrix) const {
        matrix.data = on_cpu(matrix.data);
        return matrix;
    }

    op::Linear on_cpu(const op::Linear& linear) const {
        if (linear.bias && !linear.host_bias) fail("a matrix on the host needs its bias there too");
        return {on_cpu(linear.matrix), on_cpu(linear.host_bias)};
    }

    void visit_cpu(const Activations& sent, int32_t returned_width, const Pass& work, Stage stage = {},
                   const Pass& beside_cpu = {}) {
        add(op::Unpack{sent, ActivationRole::input, owner_.exchange_});
        // In a small batch a GPU may leave a norm for its consumers to finish, which those of later segments would not.
        if (shape_.rows <= max_generated_rows) add(op::Pack{owner_.exchange_, ActivationRole::input, sent});
        stage.sent_width = sent.width;
        stage.returned_width = returned_width;
        finish_(stage, std::exchange(pending_, {}), work, beside_cpu);
    }

    const Offload& owner_;
    BatchShape shape_;
    Finish finish_;
    Pass pending_;
};

uint64_t Offload::exchange_bytes(const Networks& networks, const Capacity& capacity) {
    return passed_bytes(networks, capacity) + divided_sum_bytes(networks, capacity) + sizeof(int32_t) * op::max_experts;
}

uint64_t Offload::host_bytes(const Networks& networks, const Capacity& capacity) {
    if (!networks.offloads && !networks.divides_experts) return 0;
    constexpr uint64_t for_small_batches = 64 * mebibyte;
    // For each choice, the CPU keeps its input and its hidden values in f32, which are at most two rows, and one of
    // them quantised, which is under half a row.
    const uint64_t for_divided_batches = divided_sum_bytes(networks, capacity) * networks.model.choices() * 5 / 2;
    const uint64_t bytes = for_small_batches + for_divided_batches + 2 * passed_bytes(networks, capacity);
    if (!networks.maps_weights) return bytes;
    Arena unused;
    return bytes + lay_out(networks, *open_device("CPU", {.threads = 1}), capacity, unused).workspace_bytes;
}

std::string Offload::mapping_folder() {
    return user_cache_folder() + "/quern";
}

void Offload::require_room_to_map(uint64_t bytes) {
    std::filesystem::path existing = std::filesystem::absolute(mapping_folder());
    while (!is_folder(existing.string()) && existing.has_relative_path()) existing = existing.parent_path();
    // If the system does not tell, the room counts as endless.
    std::error_code unknown;
    if (const uint64_t room = std::filesystem::space(existing, unknown).available; room < bytes) {
        fail(
            "the weights that RAM cannot hold need {} on the disk of {}, which has {} free; XDG_CACHE_HOME can name "
            "another",
            format_bytes(bytes), mapping_folder(), format_bytes(room));
    }
}

Offload::Offload(Device& gpu, const DeviceOptions& options, const std::optional<CpuAssist>& assist)
    : gpu_(gpu),
      assist_(assist),
      cpu_(static_cast<HostDevice*>(open_device("CPU", {.threads = options.threads}).release())) {}

Buffer Offload::allocate(uint64_t bytes) {
    const SharedBuffer shared = gpu_.allocate_shared(bytes);
    on_cpu_[shared.buffer] = cpu_->adopt({shared.memory, bytes});
    return shared.buffer;
}

Buffer Offload::allocate_mapped(uint64_t bytes) {
    const std::string folder = mapping_folder();
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    if (error) fail("cannot create {} for mapped weights: {}", folder, error.message());
    const Buffer buffer = cpu_->adopt(mappings_.emplace_back(folder, bytes).bytes());
    return on_cpu_[buffer] = buffer;
}

void Offload::prepare(const Networks& networks, const Capacity& capacity, const Pass& whole, Address exchange) {
    most_rows_ = most_cpu_rows(networks, capacity);
    exchange_ = exchange;
    gpu_sums_ = exchange_ + passed_bytes(networks, capacity);
    gpu_chosen_ = gpu_sums_ + divided_sum_bytes(networks, capacity);
    const int32_t divided_rows = assist_ ? assist_->most_rows : 0;
    const int32_t rows = std::max(most_rows_, divided_rows);
    // Products read nothing of a batch but its size.
    tables_ = {.counts = {cpu_->allocate(sizeof(BatchCounts))}, .rows = {cpu_->allocate(sizeof(BatchRow) * rows)}};
    input_ = {cpu_->allocate(passed_bytes(networks, capacity))};
    output_ = {cpu_->allocate(passed_bytes(networks, capacity))};
    choices_ = {cpu_->allocate(sizeof(op::Choice) * rows * networks.model.choices())};
    workspace_ = {cpu_->allocate(std::max(cpu_workspace_bytes(whole, most_rows_), divided_workspace_bytes(whole)))};
}

uint64_t Offload::cpu_workspace_bytes(const Pass& whole, int32_t rows) const {
    const BatchShape shape{RowKind::prompt, rows};
    uint64_t most = 0;
    Splitter(*this, shape, [&](Stage /*stage*/, const Pass& /*on_gpu*/, const Pass& work, const Pass& /*beside*/) {
        most = std::max(most, cpu_->workspace_bytes({shape, {}, {}, work.data(), static_cast<uint32_t>(work.size())}));
    }).split(whole);
    return most;
}

uint64_t Offload::divided_workspace_bytes(const Pass& whole) const {
    if (!assist_) return 0;
    Pass experts;
    for (const Operation& operation : whole) {
        std::optional<op::Experts> layer = host_experts_of(operation);
        if (!layer) continue;
        layer->shared = {};
        experts.emplace_back(*layer);
    }
    return cpu_->workspace_bytes(
        {{RowKind::prompt, assist_->most_rows}, {}, {}, experts.data(), static_cast<uint32_t>(experts.size())});
}

Offload::Program Offload::record(const SegmentSpec& spec) {
    const auto holding = [](SegmentSpec part, const Pass& pass) {
        part.operations = pass.data();
        part.operation_count = static_cast<uint32_t>(pass.size());
        return part;
    };
    Program program;
    Splitter(*this, spec.shape, [&](Stage stage, const Pass& on_gpu, const Pass& on_cpu, const Pass& beside_cpu) {
        stage.on_gpu = gpu_.record(holding(spec, on_gpu));
        if (!on_cpu.empty()) stage.on_cpu = cpu_->record(holding({spec.shape, tables_, workspace_}, on_cpu));
        if (!beside_cpu.empty()) stage.beside_cpu = gpu_.record(holding(spec, beside_cpu));
        program.push_back(stage);
    }).split({spec.operations, spec.operation_count});
    return program;
}

void Offload::run(const Program& program, int32_t rows) {
    *cpu_->at<BatchCounts>(tables_.counts) = {rows};
    for (const Stage& stage : program) {
        gpu_.run(stage.on_gpu);
        if (stage.sent_width == 0) return;
        if (stage.choices)
            gpu_.read(stage.choices, cpu_->bytes_at(choices_, sizeof(op::Choice) * rows * stage.choice_count));
        // The choices come first, so that they are divided while the rows cross.
        if (stage.divided_experts > 0) gpu_.wait(gpu_.fence());
        gpu_.read(exchange_, cpu_->bytes_at(input_, sizeof(float) * rows * stage.sent_width));
        const Fence sent = gpu_.fence();
        if (stage.divided_experts > 0) start_gpu_experts(stage, rows);
        gpu_.wait(sent);
        cpu_->run(stage.on_cpu);
        gpu_.write(exchange_, cpu_->bytes_at(output_, sizeof(float) * rows * stage.returned_width));
    }
}

void Offload::start_gpu_experts(const Stage& stage, int32_t rows) {
    const std::span choices(cpu_->at<op::Choice>(choices_), size_t{1} * rows * stage.choice_count);
    const GpuShare share = assist_.value().divide(choices, stage.choice_count - 1, stage.divided_experts);
    gpu_.write(stage.choices, std::as_bytes(std::span(share.choices)));
    gpu_.write(gpu_chosen_, std::as_bytes(std::span(share.chosen)));
    gpu_.run(stage.beside_cpu);
    // A queue may hold back its commands until a fence.
    gpu_.fence();
}

}  // namespace quern
