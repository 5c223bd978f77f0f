// Telling drafters apart, and the plainest of them: another model with the same vocabulary.

#include "models/drafter.h"

#include <algorithm>

#include "base/fail.h"
#include "models/weights.h"

namespace quern {
namespace {

class SmallModel final : public Drafter {
public:
    void add_history(Pass& pass, const ForwardMemory& memory, bool verifies) const override {
        StackWriter writer(pass, memory, memory.drafter, verifies);
        writer.add_embedding(stack);
        writer.add_layers(stack, false);
    }

    void add_replay(Pass& pass, const ForwardMemory& memory) const override {
        StackWriter(pass, memory, memory.drafter, true).add_replays(stack);
    }

    Pass draft_pass(const ForwardMemory& memory, bool /*first*/) const override {
        StackMemory on_copy = memory.drafter;
        on_copy.states = memory.draft_states;
        on_copy.slot_stride = state_bytes;
        Pass pass;
        StackWriter writer(pass, memory, on_copy);
        writer.add_embedding(stack);
        writer.add_layers(stack, true);
        writer.add_head(stack.final_norm, stack.head, Outputs::logits);
        return pass;
    }
};

}  // namespace

DrafterKind drafter_kind_of(const ModelFile& file) {
    if (file.architecture().starts_with("dflash")) return DrafterKind::dflash;
    const auto is_joiner = [](const TensorInfo& tensor) { return tensor.name.ends_with(".nextn.eh_proj.weight"); };
    return std::ranges::any_of(file.tensors(), is_joiner) ? DrafterKind::mtp : DrafterKind::small_model;
}

std::unique_ptr<Drafter> bind_small_model(Weights& weights, const Model& model) {
    auto drafter = std::make_unique<SmallModel>();
    drafter->stack = bind_model(weights);
    if (drafter->stack.vocabulary() != model.vocabulary()) {
        fail("the draft model {} has {} tokens, but the model has {}", weights.file().path(),
             drafter->stack.vocabulary(), model.vocabulary());
    }
    drafter->state_bytes = drafter->stack.state_bytes();
    drafter->drafts_on_copy = drafter->state_bytes > 0;
    return drafter;
}

}  // namespace quern
