// Multi-token prediction: one more attention layer, whose row joins a token with the hidden state before it.

#include "base/arithmetic.h"
#include "base/fail.h"
#include "models/binder.h"
#include "models/drafter.h"
#include "models/registry.h"

namespace quern {
namespace {

/// What keeping the MTP layer's history adds to a prompt, as a share. It takes the joiner, the layer's keys and values,
/// and all of the model's last layer, which a prompt otherwise leaves after its projections.
double history_cost_of(const Model& model, const Layer& mtp_layer) {
    double whole = 0;
    for (const Layer& layer : model.layers) whole += layer.active_weights;
    const KvCache cache = mtp_layer.needs.cache.value_or(LayerNeeds::Cache{}).shape;
    const double width = model.width();
    const Layer& last = model.layers.back();
    const double rest_of_last = last.active_weights - width * last.needs.projected_width;
    return (2 * width * width + 2 * width * cache.heads * cache.head_size + rest_of_last) / whole;
}

/// A sequence's state is the model's residual at its last token.
class Mtp final : public Drafter {
public:
    Mtp(Binder& binder, const Model& model, const Matrix& head) : model_norm_(model.final_norm) {
        const int32_t index = binder.layers();
        const int32_t width = model.width();
        if (binder.width() != width)
            fail("the MTP layer of {} is {} wide, but the model is {}", binder.weights().file().path(), binder.width(),
                 width);
        const auto has = [&](const char* name) {
            return binder.weights().has(Binder::tensor_name(index, name) + ".weight");
        };
        const auto table = [&](const char* name, const Matrix& shared) {
            return has(name) ? binder.matrix(index, name, width, model.vocabulary()) : shared;
        };
        stack.embedding = table("nextn.embed_tokens", model.embedding);
        stack.head = table("nextn.shared_head_head", head);
        stack.final_norm =
            has("nextn.shared_head_norm") ? binder.norm(index, "nextn.shared_head_norm") : model.final_norm;
        embedded_norm_ = binder.norm(index, "nextn.enorm");
        hidden_norm_ = binder.norm(index, "nextn.hnorm");
        joiner_ = binder.matrix(index, "nextn.eh_proj", 2 * width, width);
        const Layer& layer =
            stack.layers.emplace_back(architecture_of(binder.weights().file()).bind_layer(binder, index));
        binder.require_all_bound(index);

        state_bytes = round_up(sizeof(float) * width, address_alignment);
        needs_last_layer = true;
        history_cost = history_cost_of(model, layer);
    }

    void add_history(Pass& pass, const ForwardMemory& memory, bool /*verifies*/) const override {
        Builder builder(pass, memory, memory.drafter, stack.width());
        add_input(builder, memory, memory.drafter.states, memory.drafter.slot_stride, model_norm_);
        builder.store_keys_and_values(stack.layers[0]);
        add_replay(pass, memory);
    }

    void add_replay(Pass& pass, const ForwardMemory& memory) const override {
        pass.emplace_back(
            op::Carry{memory.target.residual, stack.width(), memory.drafter.states, memory.drafter.slot_stride});
    }

    Pass draft_pass(const ForwardMemory& memory, bool first) const override {
        Pass pass;
        Builder builder(pass, memory, memory.drafter, stack.width());
        if (first) {
            add_input(builder, memory, memory.drafter.states, memory.drafter.slot_stride, model_norm_);
        } else {
            add_input(builder, memory, memory.draft_states, state_bytes, stack.final_norm);
        }
        builder.run_layers(stack, true);
        builder.emit(op::Carry{memory.drafter.residual, stack.width(), memory.draft_states, state_bytes});
        builder.head(stack.final_norm, stack.head);
        return pass;
    }

private:
    void add_input(Builder& builder, const ForwardMemory& memory, Address carried, uint64_t stride,
                   const op::NormWeights& final_norm) const {
        const Address residual = memory.drafter.residual;
        const Activations joined{memory.mixed, joiner_.columns};
        builder.embed(stack.embedding);
        builder.emit(op::JoinHidden{residual, embedded_norm_, memory.target.residual, carried, stride, final_norm,
                                    hidden_norm_, joined});
        builder.emit(op::Clear{residual, stack.width()});
        builder.add(op::ProjectAdd{joined, {joiner_}});
    }

    op::NormWeights model_norm_;
    op::NormWeights embedded_norm_;
    op::NormWeights hidden_norm_;
    Matrix joiner_;
};

}  // namespace

std::unique_ptr<Drafter> bind_mtp(Weights& weights, const Model& model, const Matrix& head) {
    Binder binder(weights);
    return std::make_unique<Mtp>(binder, model, head);
}

}  // namespace quern
