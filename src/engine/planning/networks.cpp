#include "engine/planning/networks.h"

#include <algorithm>

#include "base/fail.h"
#include "engine/planning/draft_head.h"
#include "formats/side_files.h"
#include "models/registry.h"

namespace quern {
namespace {

constexpr double most_full_history_cost = 0.03;
/// Drafting is bound by reading the weights, and an error in them costs only some drafts.
constexpr TensorType type_for_16_bit_dflash = TensorType::q4_0;

bool is_assistant(const DraftingChoice& choice) {
    return choice.file && is_gemma4_assistant(*choice.file);
}

void check_vocabularies(const ModelFile& file, const ModelFile& small) {
    const auto tokens = file.metadata().texts("tokenizer.ggml.tokens");
    const auto other = small.metadata().texts("tokenizer.ggml.tokens");
    // Models of one family differ in a few special tokens, which only costs those drafts.
    size_t differences = 0;
    for (size_t i = 0; i < std::min(tokens.size(), other.size()); ++i) differences += tokens[i] != other[i] ? 1 : 0;
    if (differences > tokens.size() / 100)
        fail("the draft model {} has another vocabulary than the model", small.path());
}

DraftingChoice with_mtp(DraftingChoice dflash, const ModelFile& file, const SpeculationSettings& settings) {
    dflash.with_mtp = true;
    if (!settings.mtp_path.empty())
        dflash.mtp_file = open_model_file(ModelSource{.path = settings.mtp_path, .maps = settings.maps});
    if (const ModelFile& holder = dflash.mtp_file ? *dflash.mtp_file : file; !has_mtp_layer(holder))
        fail("{} has no MTP layer", holder.path());
    return dflash;
}

}  // namespace

std::vector<DraftingChoice> drafting_choices(const ModelFile& file, const SpeculationSettings& settings) {
    const bool has_mtp = drafter_kind_of(file) == DrafterKind::mtp;
    std::string path = settings.draft_path;
    if (settings.drafter == DrafterKind::none || settings.most_drafts == 0 ||
        (!settings.drafter && path.empty() && !has_mtp))
        return {{}};
    if (path.empty() && settings.drafter == DrafterKind::mtp && !has_mtp) fail("{} has no MTP layer", file.path());
    if (path.empty() && settings.drafter && settings.drafter != DrafterKind::mtp)
        fail("--spec-type {} needs a file: give -md", name_of(*settings.drafter));

    DraftingChoice choice{DrafterKind::mtp};
    if (!path.empty()) {
        const ModelFile& side_file =
            choice.file.emplace(open_model_file(ModelSource{.path = path, .maps = settings.maps}));
        if (const std::string_view kind = unsupported_drafter_kind(side_file); !kind.empty())
            fail("{} is a drafter of the kind {}, which Quern cannot run yet", path, kind);
        choice.kind = drafter_kind_of(side_file);
        // A whole model drafts as itself, whatever else it has.
        if (has_mtp_layer(side_file) && choice.kind == DrafterKind::mtp &&
            side_file.find("blk.0.attn_norm.weight") != nullptr && settings.drafter != DrafterKind::mtp) {
            choice.kind = DrafterKind::small_model;
        }
        if (settings.drafter && settings.drafter != choice.kind)
            fail("{} is a drafter for --spec-type {}, not {}", path, name_of(choice.kind), name_of(*settings.drafter));
        if (choice.kind == DrafterKind::small_model) check_vocabularies(file, side_file);
    }
    std::vector<DraftingChoice> choices;
    const auto offer = [&](const DraftingChoice& offered) {
        if (offered.kind != DrafterKind::small_model && !is_assistant(offered) && head_is_worth_copying(file, settings))
            choices.emplace_back(offered).copies_head = true;
        choices.push_back(offered);
    };
    const bool may_go = !settings.drafter && (path.empty() || settings.draft_path_found);
    if (settings.with_mtp && choice.kind == DrafterKind::dflash) {
        const DraftingChoice pair = with_mtp(choice, file, settings);
        offer(pair);
        // MTP is the smaller of the two, but a drafter that a flag named stays.
        if (!settings.drafter) offer(may_go ? DraftingChoice{DrafterKind::mtp, pair.mtp_file} : choice);
    } else {
        offer(choice);
    }
    if (may_go) choices.emplace_back();
    return choices;
}

Model outline_of(const ModelFile& file, const Device& device) {
    Arena unused;
    Weights weights(file, device, unused, unused);
    return bind_model(weights);
}

DraftingChoice possible_drafting(const Arrangement& arrangement, const Model& whole) {
    const auto last = static_cast<int32_t>(arrangement.cuts.size()) - 2;
    if (!is_assistant(arrangement.drafting) || last == 0) return arrangement.drafting;
    if (arrangement.by_tensor)
        return {.obstacle = "it reads whole KV caches, which -sm tensor divides; -sm layer keeps it"};
    Model on_main = whole;
    const Range held = Partition{last, false, arrangement.cuts}.layers(static_cast<int32_t>(whole.layers.size()));
    on_main.layers.erase(on_main.layers.begin(), on_main.layers.begin() + held.first);
    if (on_main.cache_groups() == whole.cache_groups()) return arrangement.drafting;
    return {.obstacle =
                "it reads the KV caches of the last two layers, which the last device must hold; -ts can give it more"};
}

Networks::Networks(const ModelFile& file, const Arrangement& arrangement, const SpeculationSettings& settings,
                   int32_t index, const Device& device, Arena& arena, Arena& host_arena) {
    const DraftingChoice& choice = arrangement.drafting;
    Partition partition{index, arrangement.by_tensor, arrangement.cuts};
    partition.lends_embedding = choice.kind == DrafterKind::mtp || choice.kind == DrafterKind::dflash;
    partition.lends_head = partition.lends_embedding && !choice.copies_head;
    Weights& weights = *weights_.emplace_back(
        std::make_unique<Weights>(file, device, arena, host_arena, arrangement.placement, partition));
    model = bind_model(weights);
    if (arrangement.projector && partition.embeds())
        vision = bind_vision_encoder(
            *weights_.emplace_back(std::make_unique<Weights>(*arrangement.projector, device, arena, host_arena)),
            model.width());
    takes_images_whole = arrangement.projector && model.has_bidirectional_images;
    expert_caches = ExpertCaches(weights, arena);
    offloads = host_arena.used() > 0 && !arrangement.placement.caches_experts();
    maps_weights = offloads && arrangement.placement.mapped;
    divides_experts = arrangement.cpu_may_assist && host_arena.used() > 0 && model.choices() > 0 && !maps_weights;
    speculates = settings.most_drafts > 0 && (settings.from_context || choice.kind != DrafterKind::none);
    drafts = choice.kind != DrafterKind::none;
    if (model.streams > 0 && choice.kind == DrafterKind::dflash)
        fail("DFlash cannot read a model with several residual streams");
    if (!drafts || !(partition.is_main() || (choice.kind == DrafterKind::dflash && !partition.by_tensor))) return;
    const auto weights_of = [&](const std::optional<ModelFile>& side_file) -> Weights& {
        if (!side_file) return weights;
        return *weights_.emplace_back(std::make_unique<Weights>(*side_file, device, arena, host_arena));
    };
    Weights& other = weights_of(choice.file);
    if (is_assistant(choice)) {
        drafter = bind_gemma4_assistant(other, model);
        return;
    }
    Model drafted = model;
    if (partition.count() > 1) drafted.layers = outline_of(file, device).layers;
    const DraftHead head =
        choice.copies_head && partition.is_main() ? copy_head(weights, model, settings) : DraftHead{model.head};
    const auto bind_with_head = [&](const auto& bind, Weights& source) {
        std::unique_ptr<Drafter> bound = bind(source, drafted, head.matrix);
        // Its file may have had a whole head for it.
        if (bound->stack.head.rows < model.vocabulary()) bound->skipped_tokens = head.skipped_tokens;
        return bound;
    };
    if (choice.kind == DrafterKind::dflash) other.quantise_16_bit_matrices(type_for_16_bit_dflash);
    drafter = choice.kind == DrafterKind::small_model
                  ? bind_small_model(other, drafted)
                  : bind_with_head(choice.kind == DrafterKind::mtp ? bind_mtp : bind_dflash, other);
    if (drafter->stack.ngrams() != nullptr) fail("a model with a table of n-grams cannot be a draft model");
    if (choice.with_mtp && partition.is_main())
        drafter = pair_drafters(std::move(drafter), bind_with_head(bind_mtp, weights_of(choice.mtp_file)));
    short_head_rows = head.skipped_tokens.count > 0 ? head.matrix.rows : 0;
    using enum SpeculationSettings::History;
    sparse_history = choice.kind == DrafterKind::mtp &&
                     (settings.history == sparse ||
                      (settings.history == automatic && drafter->history_cost > most_full_history_cost));
}

void Networks::load(Device& device, Device& host) {
    for (const auto& weights : std::exchange(weights_, {})) weights->load(device, host);
    expert_caches.fill(device);
}

}  // namespace quern
