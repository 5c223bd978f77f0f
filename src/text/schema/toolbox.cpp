#include "text/schema/toolbox.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace quern {

Toolbox::Toolbox(const Json& tools) : tools_(std::make_shared<Json>(tools)) {
    for (const Json& tool : *tools_) {
        const Json& function = schema::keyword(tool, "function");
        const Json& name = schema::keyword(function, "name");
        if (name.is_string() &&
            entries_.emplace(name.get<std::string>(), Entry{&schema::keyword(function, "parameters")}).second)
            names_.push_back(name);
    }
}

const Tool* Toolbox::find(std::string_view name) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return nullptr;
    Entry& entry = found->second;
    if (entry.tool) return &*entry.tool;
    Tool& tool = entry.tool.emplace(Tool{found->first, schemas_.shapes(schemas_.add(*entry.parameters))});
    std::erase_if(tool.shapes, [](const schema::Shape& shape) { return (shape.types & schema::object) == 0; });
    if (tool.shapes.empty()) {
        schemas_.unenforced().insert("type");
        tool.shapes = schemas_.shapes({});
    }
    for (schema::Shape& shape : tool.shapes) {
        if (shape.constants) schemas_.unenforced().insert("enum");
        shape.constants.reset();
        for (schema::OtherProperties& other : shape.other_properties) other.invited &= !shape.lists_no_properties;
        for (const schema::Property& property : shape.properties) tool.parameters.insert(property.name);
    }
    return &tool;
}

bool Toolbox::accepts(std::string_view name, std::string_view arguments) {
    const Tool* tool = find(name);
    try {
        const Json value = parse_json(arguments, "");
        return tool != nullptr && value.is_object() &&
               std::any_of(tool->shapes.begin(), tool->shapes.end(),
                           [&](const schema::Shape& shape) { return schemas_.fits(value, shape); });
    } catch (const Error&) {
        return false;
    }
}

}  // namespace quern
