#include "doctor/verdict_file.h"

#include <fmt/core.h>

#include <filesystem>
#include <set>

#include "base/files.h"
#include "base/log.h"
#include "base/system.h"
#include "device/backend_name.h"
#include "device/loader.h"

namespace quern::doctor {
namespace {

constexpr int format_version = 1;

std::filesystem::path verdict_folder() {
    return user_cache_folder() + "/quern/devices";
}

std::filesystem::path path_for(const DeviceInfo& device) {
    return verdict_folder() / fmt::format("{}.json", device.name);
}

Json identity_of(const DeviceInfo& device) {
    const std::string code = code_path(device.name);
    return {{"version", format_version},
            {"description", device.description},
            {"driver", device.driver},
            {"build", fmt::format("{} {}", std::filesystem::file_size(code),
                                  std::filesystem::last_write_time(code).time_since_epoch().count())}};
}

std::string kernels_name(const Json& identity, KernelFamily family, KernelLevel level) {
    return fmt::format("{} {} on {}", name_of(level), name_of(family), identity.at("description").get<std::string>());
}

/// The first release kept no list. It refused kernels only before their first use, so those have written nothing.
Json faulty_in_first_release(const Json& kept) {
    Json faulty = Json::object();
    for (size_t i = 0; i < kernel_families; ++i) {
        const auto family = static_cast<KernelFamily>(i);
        for (const KernelLevel level : {KernelLevel::best, KernelLevel::portable}) {
            if (level < kept.at(name_of(family)).at("level").get<KernelLevel>())
                faulty[kernels_name(kept.at("for"), family, level)] = "never used";
        }
    }
    return faulty;
}

/// Only a device that has never been more than a rival says that it was not.
bool was_used(const Json& kept) {
    return kept.value("used", Json(true)) != false;
}

Json read_verdicts(const std::filesystem::path& path) {
    try {
        Json kept = parse_json(read_file(path.string()), "the verdict");
        if (!kept.contains("faulty")) kept["faulty"] = faulty_in_first_release(kept);
        if (kept.at("for").at("version") == format_version && kept["faulty"].is_object()) return kept;
    } catch (const std::exception& error) {
        log::debug("no verdict is known from {}: {}", path.string(), error.what());
    }
    return {{"for", nullptr}, {"faulty", Json::object()}};
}

}  // namespace

VerdictFile::VerdictFile(const DeviceInfo& device) : contents(read_verdicts(path_for(device))), device_(device) {
    if (contents["for"] != identity_of(device)) forget_verdicts();
}

bool VerdictFile::exists() const {
    return is_file(path_for(device_).string());
}

void VerdictFile::forget_verdicts() {
    const bool used = was_used(contents);
    contents = {{"for", identity_of(device_)}, {"faulty", contents["faulty"]}};
    if (!used) contents["used"] = false;
}

void VerdictFile::note_faulty(KernelFamily family, KernelLevel level) {
    const std::string name = kernels_name(contents["for"], family, level);
    if (!contents["faulty"].contains(name))
        contents["faulty"][name] = was_used(contents) ? "may have been used" : "never used";
}

void VerdictFile::save() const {
    try {
        std::filesystem::create_directories(verdict_folder());
        AtomicFile file(path_for(device_).string());
        file.write(dump(contents, 2));
        file.commit();
    } catch (const std::exception& error) {
        log::warning("{} will be checked again at the next start: {}", device_.name, error.what());
    }
}

std::vector<std::string> faulty_kernels(std::span<const Correction> corrected) {
    std::set<std::string> names;
    std::set<std::string, std::less<>> used_backends{""};
    std::error_code absent;
    for (const auto& entry : std::filesystem::directory_iterator(verdict_folder(), absent)) {
        if (entry.path().extension() != ".json") continue;
        const Json kept = read_verdicts(entry.path());
        if (was_used(kept)) used_backends.insert(backend_name(entry.path().stem().string()));
        for (const auto& kernels : kept.at("faulty").items()) {
            if (kernels.value() != "never used") names.insert(kernels.key());
        }
    }
    for (const Correction& correction : corrected) {
        if (used_backends.contains(correction.backend)) names.emplace(correction.name);
    }
    return {names.begin(), names.end()};
}

}  // namespace quern::doctor
