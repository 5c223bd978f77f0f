#include "base/system.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace quern {

std::optional<std::string> environment_variable(const char* name) {
    const char* value = std::getenv(name);
    if (value == nullptr || *value == '\0') return std::nullopt;
    return value;
}

std::optional<bool> drives_display(const std::string& bus_address, const std::string& pci_folder) {
    std::error_code absent;
    if (bus_address.empty() || !std::filesystem::exists(pci_folder + "/" + bus_address, absent)) return std::nullopt;
    for (const auto& card : std::filesystem::directory_iterator(pci_folder + "/" + bus_address + "/drm", absent)) {
        for (const auto& connector : std::filesystem::directory_iterator(card, absent)) {
            std::string status;
            if (std::ifstream(connector.path() / "status") >> status && status == "connected") return true;
        }
    }
    return false;
}

}  // namespace quern
