#include "text/dialects/dialect.h"

#include "text/dialects/think.h"

namespace quern::dialects {

const Dialect plain{.reasoning = think_tags};

const Dialect& of_template(std::string_view source) {
    // Qwen's XML has the tags of Hermes around its own, so it is tried first.
    for (const Dialect* dialect : {&qwen_xml, &hermes_json, &llama_json}) {
        if (dialect->is_written_by(source)) return *dialect;
    }
    return plain;
}

}  // namespace quern::dialects
