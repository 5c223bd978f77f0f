// Multi-token prediction: one more attention layer, whose row joins a token with the hidden state before it.

#include "base/arithmetic.h"
#include "base/fail.h"
#include "models/binder.h"
#include "models/drafter.h"

namespace quern {
namespace {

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
            has("nextn.shared_head_norm") ? binder.norm(index, "nextn.shared_head_norm", width) : model.final_norm;
        embedded_norm_ = binder.norm(index, "nextn.enorm", width);
        hidden_norm_ = binder.norm(index, "nextn.hnorm", width);
        joiner_ = binder.matrix(index, "nextn.eh_proj", 2 * width, width);
        Layer& layer = stack.layers.emplace_back();
        binder.bind_attention(layer, index, binder.rope(false), true);
        binder.bind_ffn(layer, index, "post_attention_norm");

        state_bytes = round_up(sizeof(float) * width, address_alignment);
        needs_last_layer = true;
        double whole = 0;
        for (const Layer& own : model.layers) whole += own.weight_count();
        const Layer& last = model.layers.back();
        history_cost =
            (last.weight_count() + width * (2.0 * width + 2 * layer.projections[1].rows - last.projected_width())) /
            whole;
    }

    void add_history(Pass& pass, const ForwardMemory& memory, bool /*verifies*/) const override {
        add_input(pass, memory, memory.drafter.states, memory.drafter.slot_stride, model_norm_);
        StackWriter(pass, memory, memory.drafter).add_history(stack.layers[0]);
        add_replay(pass, memory);
    }

    void add_replay(Pass& pass, const ForwardMemory& memory) const override {
        pass.emplace_back(
            op::Carry{memory.own.residual, stack.width(), memory.drafter.states, memory.drafter.slot_stride});
    }

    Pass draft_pass(const ForwardMemory& memory, bool first) const override {
        Pass pass;
        if (first) {
            add_input(pass, memory, memory.drafter.states, memory.drafter.slot_stride, model_norm_);
        } else {
            add_input(pass, memory, memory.draft_states, state_bytes, stack.final_norm);
        }
        StackWriter writer(pass, memory, memory.drafter);
        writer.add_mixer(stack.layers[0]);
        writer.add_rest(stack.layers[0], stack.width(), {});
        pass.emplace_back(op::Carry{memory.drafter.residual, stack.width(), memory.draft_states, state_bytes});
        writer.add_head(stack.final_norm, stack.head, Outputs::logits);
        return pass;
    }

private:
    void add_input(Pass& pass, const ForwardMemory& memory, Address carried, uint64_t stride,
                   const op::NormWeights& final_norm) const {
        const Address residual = memory.drafter.residual;
        const Activations joined{memory.mixed, joiner_.columns};
        pass.insert(pass.end(),
                    {op::Embed{stack.embedding, residual, memory.drafts},
                     op::JoinHidden{residual, embedded_norm_, memory.own.residual, carried, stride, final_norm,
                                    hidden_norm_, joined},
                     op::Clear{residual, stack.width()},
                     op::ProjectAdd{
                         joined, {joiner_}, {residual, stack.layers[0].mixer_norm, {memory.normed, stack.width()}}}});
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
