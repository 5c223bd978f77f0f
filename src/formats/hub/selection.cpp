#include "formats/hub/selection.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "base/ascii.h"
#include "base/fail.h"
#include "formats/gguf_reader.h"
#include "formats/printable.h"
#include "formats/recipe.h"

namespace quern::hub {
namespace {

Paths paths_where(const Paths& files, const auto& wanted) {
    Paths found;
    std::ranges::copy_if(files, std::back_inserter(found), wanted);
    return found;
}

Paths paths_of_role(const Paths& files, GgufRole role) {
    return paths_where(files, [&](const std::string& path) { return role_of(path) == role; });
}

Paths parts_of_gguf(const std::string& path) {
    const auto split = SplitName::parse(path);
    if (!split) return {path};
    Paths parts;
    for (int32_t number = 1; number <= split->count; ++number) parts.push_back(split->part(number));
    return parts;
}

std::string choose_gguf(const Paths& candidates, const std::string& quantisation, const std::string& source) {
    const auto preferences = quantisation.empty() ? std::vector<std::string>{"Q4_K_M", "Q4_0", "Q8_0"}
                                                  : std::vector{ascii_upper(quantisation)};
    for (const std::string& preference : preferences) {
        const Paths found =
            paths_where(candidates, [&](const std::string& path) { return has_quantisation(path, preference); });
        if (!found.empty()) return std::ranges::min(found, {}, [](const std::string& path) { return path.size(); });
    }
    if (quantisation.empty() && candidates.size() == 1) return candidates.front();
    std::string names;
    for (const std::string& candidate : candidates) names += (names.empty() ? "" : ", ") + candidate;
    fail("{} has no {} file; name one of these with :QUANT or --hf-file: {}", source, preferences.front(),
         printable(names, 1500));
}

bool belongs_to_checkpoint(const std::string& path) {
    if (path.starts_with("model") && path.find('/') == std::string::npos)
        return path.ends_with(".safetensors") || path == "model.safetensors.index.json";
    return path == "config.json" || path == "generation_config.json" || path == "tokenizer.json" ||
           path == "tokenizer_config.json" || path == "chat_template.jinja";
}

Selection select_checkpoint(const Paths& files, const Wanted& wanted, const std::string& source) {
    const Paths checkpoint = paths_where(files, belongs_to_checkpoint);
    if (std::ranges::none_of(checkpoint, [](const std::string& path) { return path.ends_with(".safetensors"); })) {
        for (const GgufRole role : {GgufRole::mtp, GgufRole::dflash, GgufRole::other_drafter}) {
            if (const Paths drafters = paths_of_role(files, role); !drafters.empty())
                fail("{} holds no model, only drafters such as {}", source, printable(drafters.front()));
        }
        fail("{} holds neither GGUF nor safetensors weights", source);
    }
    if (!wanted.quantisation.empty()) find_recipe(wanted.quantisation);
    return {"", checkpoint};
}

size_t projector_type_rank(const std::string& path) {
    return has_quantisation(path, "F16") ? 0 : has_quantisation(path, "BF16") ? 1 : 2;
}

}  // namespace

Selection select_model(const Paths& files, const Wanted& wanted, const std::string& source) {
    std::string gguf = wanted.file;
    for (const GgufRole role : wanted.roles) {
        const Paths candidates = paths_of_role(files, role);
        if (gguf.empty() && !candidates.empty()) gguf = choose_gguf(candidates, wanted.quantisation, source);
    }
    if (gguf.empty()) return select_checkpoint(files, wanted, source);
    const Paths parts = parts_of_gguf(gguf);
    for (const std::string& part : parts) {
        if (std::ranges::find(files, part) == files.end()) fail("{} has no file {}", source, printable(part, 300));
    }
    return {gguf, parts};
}

Paths select_side_file(const Paths& files, GgufRole role, const std::string& model) {
    const Paths candidates = paths_of_role(files, role);
    if (candidates.empty()) return {};
    const NameWords model_name = model_name_words(file_name_of(model));
    const auto rank = [&](const std::string& path) {
        const size_t matches = matching_words(model_name_words(file_name_of(path)), model_name);
        return std::tuple(model_name.size() - matches,
                          role == GgufRole::projector ? projector_type_rank(path) : drafter_type_rank(path),
                          path.size());
    };
    return parts_of_gguf(std::ranges::min(candidates, {}, rank));
}

}  // namespace quern::hub
