#include "lab/presets.h"

#include "base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    try {
        const quern::lab::Presets presets({data, data + size});
        for (const auto& [name, choices] : presets.all()) quern::command_line(choices);
    } catch (const quern::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
    }
    return 0;
}
