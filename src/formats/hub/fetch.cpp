// Chooses which of a repository's files make up the model.

#include <algorithm>
#include <cctype>

#include "base/ascii.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/system.h"
#include "formats/gguf_reader.h"
#include "formats/hub.h"
#include "formats/hub/http.h"
#include "formats/hub/repository.h"
#include "formats/printable.h"
#include "formats/recipe.h"

namespace quern {
namespace {

using hub::RemoteFile;
using Files = std::vector<RemoteFile>;

Files files_where(const Files& files, const auto& wanted) {
    Files found;
    std::copy_if(files.begin(), files.end(), std::back_inserter(found),
                 [&](const RemoteFile& file) { return wanted(file.path); });
    return found;
}

const std::string& checked_name(const std::string& name) {
    const auto allowed = [](unsigned char letter) {
        return std::isalnum(letter) != 0 || std::string_view("-_./").find(letter) != std::string::npos;
    };
    if (std::ranges::count(name, '/') != 1 || !std::ranges::all_of(name, allowed) ||
        name.find("..") != std::string::npos || name.front() == '/' || name.back() == '/')
        fail("expected a model's name as OWNER/NAME or OWNER/NAME:QUANT, not '{}'", printable(name));
    return name;
}

/// Whether the name, less its part numbers, ends in the quantisation as a word: Q4_K is not Q4_K_M, nor F16 BF16.
bool has_quantisation(const std::string& path, const std::string& quantisation) {
    const auto split = SplitName::parse(path);
    const std::string stem = ascii_upper(split ? split->stem : path.substr(0, path.rfind('.')));
    const size_t at = stem.rfind(quantisation);
    if (at == std::string::npos || (at > 0 && std::isalnum(static_cast<unsigned char>(stem[at - 1])) != 0))
        return false;
    return at + quantisation.size() == stem.size() || stem[at + quantisation.size()] == '-' ||
           stem[at + quantisation.size()] == '.';
}

std::string choose_gguf(const Files& models, const std::string& quantisation, std::string_view repository) {
    const auto preferences = quantisation.empty() ? std::vector<std::string>{"Q4_K_M", "Q4_0", "Q8_0"}
                                                  : std::vector{ascii_upper(quantisation)};
    for (const std::string& preference : preferences) {
        const Files found =
            files_where(models, [&](const std::string& path) { return has_quantisation(path, preference); });
        const auto shorter = [](const RemoteFile& a, const RemoteFile& b) { return a.path.size() < b.path.size(); };
        if (!found.empty()) return std::min_element(found.begin(), found.end(), shorter)->path;
    }
    if (quantisation.empty() && models.size() == 1) return models.front().path;
    std::string names;
    for (const RemoteFile& model : models) names += (names.empty() ? "" : ", ") + model.path;
    fail("{} has no {} file; name one of these with :QUANT or --hf-file: {}", repository, preferences.front(),
         printable(names, 1500));
}

std::string choose_projector(const Files& files) {
    const Files all = files_where(files, [](const std::string& path) {
        return ascii_upper(path).find("MMPROJ") != std::string::npos && path.ends_with(".gguf") &&
               path.find('/') == std::string::npos;
    });
    for (const char* type : {"F16", "BF16"}) {
        const Files found = files_where(all, [&](const std::string& path) { return has_quantisation(path, type); });
        if (!found.empty()) return found.front().path;
    }
    return all.empty() ? "" : all.front().path;
}

bool belongs_to_checkpoint(const std::string& path) {
    if (path.starts_with("model") && path.find('/') == std::string::npos)
        return path.ends_with(".safetensors") || path == "model.safetensors.index.json";
    return path == "config.json" || path == "generation_config.json" || path == "tokenizer.json" ||
           path == "tokenizer_config.json" || path == "chat_template.jinja";
}

/// Leaves in `listing` only what is needed. The source's path is relative to the snapshot.
ModelSource choose(hub::Listing& listing, std::string_view repository, const std::string& quantisation,
                   const HubOptions& options) {
    std::string file = options.file;
    const std::string projector = options.with_projector ? choose_projector(listing.files) : "";
    const Files models = files_where(listing.files, is_model_gguf);
    if (file.empty() && models.empty()) {
        listing.files = files_where(listing.files, belongs_to_checkpoint);
        if (files_where(listing.files, [](const std::string& path) {
                return path.ends_with(".safetensors");
            }).empty()) {
            fail("{} holds neither GGUF nor safetensors weights", repository);
        }
        if (!quantisation.empty()) find_recipe(quantisation);
        return {"", quantisation};
    }
    if (file.empty()) file = choose_gguf(models, quantisation, repository);
    const auto split = SplitName::parse(file);
    listing.files = files_where(listing.files, [&](const std::string& path) {
        const auto other = SplitName::parse(path);
        return path == file || path == projector ||
               (split && other && other->stem == split->stem && other->count == split->count);
    });
    if (std::ranges::count(listing.files, file, &RemoteFile::path) == 0) fail("{} has no file {}", repository, file);
    return {file};
}

}  // namespace

bool is_model_gguf(const std::string& path) {
    const std::string name = ascii_upper(std::filesystem::path(path).filename().string());
    const auto split = SplitName::parse(path);
    return name.ends_with(".GGUF") && name.find("MMPROJ") == std::string::npos &&
           name.find("IMATRIX") == std::string::npos && !name.starts_with("MTP-") && (!split || split->number == 1);
}

std::vector<HubEntry> list_hub_models(const std::string& repository, const std::string& token) {
    const Files files = hub::Repository(checked_name(repository), token).list_remote().files;
    std::map<std::string, uint64_t> sizes;
    for (const RemoteFile& file : files) {
        const auto split = SplitName::parse(file.path);
        sizes[split ? split->part(1) : file.path] += file.size;
    }
    std::vector<HubEntry> models;
    for (const RemoteFile& file : files_where(files, is_model_gguf)) models.push_back({file.path, sizes[file.path]});
    return models;
}

std::string fetch_url(const std::string& url, uint64_t most_bytes) {
    std::string body;
    const hub::HttpReply reply = hub::http_get(url, "", 0, [&](long /*status*/, std::string_view part) {
        if (body.size() + part.size() > most_bytes) fail("{} is longer than {} bytes", printable(url), most_bytes);
        body += part;
    });
    if (reply.status != 200) fail("{} answered {}", printable(url), reply.status);
    return body;
}

ModelSource fetch_model(std::string_view name, const HubOptions& options) {
    name = trim_white_space(name);
    const std::string repository_name(name.substr(0, name.find(':')));
    const std::string quantisation(name.substr(std::min(name.size(), repository_name.size() + 1)));
    const hub::Repository repository(checked_name(repository_name), options.token);
    const std::string flag = ascii_upper(environment_variable("HF_HUB_OFFLINE").value_or("0"));
    const bool offline = options.offline || flag == "1" || flag == "TRUE" || flag == "YES" || flag == "ON";
    std::string why_offline(offline ? options.why_offline : "");
    hub::Listing listing;
    try {
        if (why_offline.empty()) listing = repository.list_remote();
    } catch (const hub::Unreachable& error) {
        why_offline = fmt::format("the hub cannot be reached ({})", error.what());
    }
    if (!why_offline.empty()) {
        listing = repository.list_cached();
        if (listing.files.empty()) fail("{} has not been downloaded, and {}", repository_name, why_offline);
        log::info("using the cached copy of {}, since {}", repository_name, why_offline);
    }
    ModelSource source =
        choose(listing, (why_offline.empty() ? "" : "the cached copy of ") + repository_name, quantisation, options);
    if (why_offline.empty()) repository.download(listing.commit, listing.files);
    source.path = repository.snapshot(listing.commit).string() + (source.path.empty() ? "" : "/") + source.path;
    return source;
}

}  // namespace quern
