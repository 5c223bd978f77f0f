#include <filesystem>

#include "app/open_model.h"
#include "app/values.h"
#include "base/fail.h"
#include "base/progress_bar.h"
#include "base/units.h"
#include "cli/commands.h"
#include "formats/gguf_writer.h"
#include "formats/recipe.h"

namespace quern::cli {

int quantize_command(Arguments arguments) {
    Settings settings{.model = {.finds_projector = false}, .engine = {.speculation = SpeculationSettings::none()}};
    const std::string description = fmt::format(
        "Writes a GGUF file or a safetensors folder as one GGUF file, which llama.cpp loads too.\nTYPE is one of {}.",
        recipe_names());
    const Syntax syntax{
        "quern quantize IN OUT.gguf TYPE",
        description,
        {{"-hf, --hf-repo", "OWNER/NAME", "Take IN from Hugging Face, and leave that operand out.",
          [&](std::string_view name) { settings.model.hub_name = name; }},
         {"-t, --threads", "N", "Default: all.",
          [&](std::string_view count) { settings.engine.device_options.threads = parse_int(count, 0, 1024); }}},
        3};
    const std::vector<std::string> operands = parse_arguments(syntax, arguments);
    if (operands.size() != (settings.model.hub_name.empty() ? 3 : 2)) fail("usage: {}", syntax.usage);
    if (operands.size() == 3) settings.model.path = operands.front();
    settings.model.quantisation = find_recipe(operands.back()).name;
    const std::string& output = operands[operands.size() - 2];

    const ModelFile model = open_any_model(settings);
    if (std::error_code absent; std::filesystem::equivalent(model.path(), output, absent)) {
        fail("{} is the input too; choose another name, so that the original is kept", output);
    }
    {
        ProgressBar bar("quantising", model.weight_bytes(), format_bytes);
        uint64_t done = 0;
        write_gguf(model, output, [&](const TensorInfo& tensor) { bar.show(done += tensor.bytes()); });
    }
    fmt::print("{}: {}, {:.2f} bits a weight\n", output, format_bytes(model.weight_bytes()),
               8 * static_cast<double>(model.weight_bytes()) / static_cast<double>(model.weight_count()));
    return 0;
}

}  // namespace quern::cli
