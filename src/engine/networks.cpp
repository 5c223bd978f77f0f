#include "engine/networks.h"

#include <algorithm>

#include "base/fail.h"
#include "formats/side_files.h"
#include "models/registry.h"

namespace quern {
namespace {

constexpr double most_full_history_cost = 0.03;

const TensorInfo* head_of(const ModelFile& file) {
    const TensorInfo* own = file.find("output.weight");
    return own != nullptr ? own : file.find("token_embd.weight");
}

void check_vocabularies(const ModelFile& file, const ModelFile& small) {
    const auto own = file.metadata().texts("tokenizer.ggml.tokens");
    const auto other = small.metadata().texts("tokenizer.ggml.tokens");
    // Models of one family differ in a few special tokens, which only costs those drafts.
    size_t differences = 0;
    for (size_t i = 0; i < std::min(own.size(), other.size()); ++i) differences += own[i] != other[i] ? 1 : 0;
    if (differences > own.size() / 100) fail("the draft model {} has another vocabulary than the model", small.path());
}

}  // namespace

std::vector<DraftingChoice> drafting_choices(const ModelFile& file, const SpeculationSettings& settings) {
    const bool has_own = drafter_kind_of(file) == DrafterKind::mtp;
    std::string path = settings.draft_path;
    if (settings.drafter == DrafterKind::none || settings.most_drafts == 0 ||
        (!settings.drafter && path.empty() && !has_own))
        return {{}};
    if (path.empty() && settings.drafter == DrafterKind::mtp && !has_own) fail("{} has no MTP layer", file.path());
    if (path.empty() && settings.drafter && settings.drafter != DrafterKind::mtp)
        fail("--spec-type {} needs a file: give -md", name_of(*settings.drafter));

    DraftingChoice choice{DrafterKind::mtp};
    if (!path.empty()) {
        const ModelFile& own = choice.file.emplace(open_model_file(ModelSource{.path = path, .maps = settings.maps}));
        if (const std::string_view kind = unsupported_drafter_kind(own); !kind.empty())
            fail("{} is a drafter of the kind {}, which Quern cannot run yet", path, kind);
        choice.kind = drafter_kind_of(own);
        // A whole model drafts as itself, whatever else it has.
        if (choice.kind == DrafterKind::mtp && own.find("blk.0.attn_norm.weight") != nullptr &&
            settings.drafter != DrafterKind::mtp) {
            choice.kind = DrafterKind::small_model;
        }
        if (settings.drafter && settings.drafter != choice.kind)
            fail("{} is a drafter for --spec-type {}, not {}", path, name_of(choice.kind), name_of(*settings.drafter));
        if (choice.kind == DrafterKind::small_model) check_vocabularies(file, own);
    }
    std::vector choices{choice};
    const TensorInfo* head = head_of(file);
    if (choice.kind != DrafterKind::small_model && head != nullptr && head->columns() % 256 == 0 &&
        8 * head->bytes() > 5 * static_cast<uint64_t>(head->values())) {
        choices.insert(choices.begin(), choice)->coarse_head = true;
    }
    if (!settings.drafter && (path.empty() || settings.draft_path_found)) choices.emplace_back();
    return choices;
}

Model outline_of(const ModelFile& file, const Device& device) {
    Arena unused;
    Weights weights(file, device, unused, unused);
    return bind_model(weights);
}

Networks::Networks(const ModelFile& file, const Arrangement& arrangement, const SpeculationSettings& settings,
                   int32_t index, const Device& device, Arena& arena, Arena& host_arena) {
    const DraftingChoice& choice = arrangement.drafting;
    Share share{index, arrangement.by_tensor, arrangement.cuts};
    share.lends_embedding = choice.kind == DrafterKind::mtp || choice.kind == DrafterKind::dflash;
    share.lends_head = share.lends_embedding && !choice.coarse_head;
    Weights& own = *weights_.emplace_back(
        std::make_unique<Weights>(file, device, arena, host_arena, arrangement.placement, share));
    model = bind_model(own);
    if (arrangement.projector && share.embeds())
        vision.emplace(
            *weights_.emplace_back(std::make_unique<Weights>(*arrangement.projector, device, arena, host_arena)),
            model.width());
    offloads = host_arena.used() > 0;
    speculates = settings.most_drafts > 0 && (settings.from_context || choice.kind != DrafterKind::none);
    drafts = choice.kind != DrafterKind::none;
    if (!drafts || !(share.is_main() || (choice.kind == DrafterKind::dflash && !share.by_tensor))) return;
    Model drafted = model;
    if (share.count() > 1) drafted.layers = outline_of(file, device).layers;
    Weights& other =
        choice.file ? *weights_.emplace_back(std::make_unique<Weights>(*choice.file, device, arena, host_arena)) : own;
    const Matrix head = choice.coarse_head && share.is_main()
                            ? own.coarse_copy(head_of(file)->name, model.width(), model.vocabulary())
                            : model.head;
    drafter = choice.kind == DrafterKind::small_model
                  ? bind_small_model(other, drafted)
                  : (choice.kind == DrafterKind::mtp ? bind_mtp : bind_dflash)(other, drafted, head);
    using enum SpeculationSettings::History;
    sparse_history = choice.kind == DrafterKind::mtp &&
                     (settings.history == sparse ||
                      (settings.history == automatic && drafter->history_cost > most_full_history_cost));
}

void Networks::load(Device& device) {
    for (const auto& own : std::exchange(weights_, {})) own->load(device);
}

}  // namespace quern
