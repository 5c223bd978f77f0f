#include "engine/cache/disk_store.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/fail.h"
#include "base/files.h"
#include "base/log.h"
#include "base/units.h"

namespace quern {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view name_start = "quern-";
constexpr size_t most_files = 65536;
constexpr uint64_t most_unwritten_bytes = 256 * mebibyte;

std::string prefix_of(const Digest& identity) {
    return fmt::format("{}{:016x}-", name_start, identity.low);
}

std::string entry_name(const Digest& identity, const Digest& node, bool is_state) {
    return fmt::format("{}{}.{}", prefix_of(identity), node.hex(), is_state ? "state" : "page");
}

template <class T>
bool read_into(std::ifstream& file, std::span<T> values) {
    return static_cast<bool>(file.read(reinterpret_cast<char*>(values.data()), values.size_bytes()));
}

bool is_entry(const std::string& name) {
    return name.starts_with(name_start) && (name.ends_with(".page") || name.ends_with(".state"));
}

void create_private_folder(const std::string& folder) {
    if (fs::create_directories(folder)) fs::permissions(folder, fs::perms::owner_all);
}

}  // namespace

void drop_suspect_entries(const std::string& folder, const std::vector<std::string>& faulty_kernels) {
    const std::string notes = (fs::path(folder) / "faulty-kernels.txt").string();
    const std::string noted = "\n" + (is_file(notes) ? read_text_file(notes) : "");
    std::string added;
    for (const std::string& name : faulty_kernels) {
        if (noted.find("\n" + name + "\n") == std::string::npos) added += name + "\n";
    }
    if (added.empty()) return;
    size_t dropped = 0;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder, absent)) {
        if (is_entry(entry.path().filename().string())) dropped += fs::remove(entry.path()) ? 1 : 0;
    }
    if (dropped > 0)
        log::warning("the cached prompts in {} are dropped, since a faulty kernel may have written them: {}", folder,
                     added.substr(0, added.find('\n')));
    try {
        create_private_folder(folder);
        OutputFile(notes).write(added);
    } catch (const std::exception& error) {
        log::warning("cached prompts will be dropped again at the next start: {}", error.what());
    }
}

DiskStore::DiskStore(std::string folder, uint64_t budget, const Digest& identity)
    : folder_(std::move(folder)), budget_(budget), identity_(identity) {
    create_private_folder(folder_);
    scan();
    writer_ = std::thread([this] { work(); });
}

DiskStore::~DiskStore() {
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    changed_.notify_one();
    writer_.join();
}

void DiskStore::scan() {
    std::vector<std::pair<fs::file_time_type, File>> found;
    for (const auto& entry : fs::directory_iterator(folder_)) {
        const std::string name = entry.path().filename().string();
        std::error_code vanished;
        const auto time = entry.last_write_time(vanished);
        const uint64_t size = vanished ? 0 : entry.file_size(vanished);
        if (vanished || !name.starts_with(name_start)) continue;
        if (is_entry(name)) {
            found.emplace_back(time, File{name, size});
        } else if (name.find(".partial") != std::string::npos &&
                   fs::file_time_type::clock::now() - time > std::chrono::minutes(10)) {
            // A younger one may belong to another server that shares the folder.
            fs::remove(entry.path(), vanished);
        }
    }
    std::sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
    for (const auto& [time, file] : found) {
        index_[file.name] = files_.insert(files_.end(), file);
        bytes_ += file.bytes;
    }
}

std::vector<EntryHeader> DiskStore::read_headers(std::span<const Digest> identities) const {
    const std::lock_guard lock(mutex_);
    std::vector<EntryHeader> headers;
    for (const File& file : files_) {
        if (std::ranges::none_of(identities, [&](const Digest& one) { return file.name.starts_with(prefix_of(one)); }))
            continue;
        std::ifstream stream(fs::path(folder_) / file.name, std::ios::binary);
        EntryHeader header;
        if (read_into(stream, std::span(&header, 1)) && header.well_formed()) headers.push_back(header);
    }
    return headers;
}

std::string DiskStore::name_of(const Digest& node, bool is_state) const {
    return entry_name(identity_, node, is_state);
}

void DiskStore::stand_in(const Digest& node, bool is_state, const Digest& other_identity, const Digest& other_node) {
    const std::lock_guard lock(mutex_);
    stand_ins_.emplace(name_of(node, is_state),
                       StandIn{entry_name(other_identity, other_node, is_state), other_identity});
}

const std::string& DiskStore::file_of(const std::string& name) const {
    const auto found = stand_ins_.find(name);
    return found == stand_ins_.end() || index_.contains(name) ? name : found->second.name;
}

std::optional<Digest> DiskStore::identity_of_stand_in(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    return file_of(name) != name ? std::optional(stand_ins_.at(name).identity) : std::nullopt;
}

bool DiskStore::contains(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    return index_.contains(file_of(name));
}

void DiskStore::touch(const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (const auto found = index_.find(file_of(name)); found != index_.end())
        files_.splice(files_.end(), files_, found->second);
}

SharedBytes DiskStore::read(const std::string& name) {
    File file;
    {
        const std::lock_guard lock(mutex_);
        const auto found = index_.find(file_of(name));
        if (found == index_.end()) return nullptr;
        file = *found->second;
    }
    if (file.unwritten) return file.unwritten;
    std::ifstream stream(fs::path(folder_) / file.name, std::ios::binary);
    EntryHeader header;
    if (read_into(stream, std::span(&header, 1)) && header.well_formed() && header.payload_bytes < file.bytes) {
        auto payload = std::make_shared<Bytes>(header.payload_bytes);
        if (read_into(stream, std::span(*payload)) && header.checksum == header.checksum_with(*payload)) return payload;
    }
    log::warning("the cache entry {} is missing or damaged, so its tokens will be read again", file.name);
    remove(name);
    return nullptr;
}

void DiskStore::write(const std::string& name, const EntryHeader& header, SharedBytes payload) {
    const std::lock_guard lock(mutex_);
    const uint64_t size = sizeof header + payload->size();
    if (size > budget_ || index_.contains(name)) return;
    while (bytes_ + size > budget_ || files_.size() >= most_files) {
        jobs_.push_back({files_.front().name});
        forget(jobs_.back().name);
    }
    index_[name] = files_.insert(files_.end(), {name, size, payload});
    bytes_ += size;
    unwritten_bytes_ += payload->size();
    jobs_.push_back({name, header, std::move(payload)});
    changed_.notify_one();
}

void DiskStore::remove(const std::string& name) {
    const std::lock_guard lock(mutex_);
    // A stand-in may lie behind the entry itself.
    while (index_.contains(file_of(name))) {
        jobs_.push_back({file_of(name)});
        forget(jobs_.back().name);
    }
    changed_.notify_one();
}

void DiskStore::forget(const std::string& name) {
    const auto found = index_.find(name);
    bytes_ -= found->second->bytes;
    files_.erase(found->second);
    index_.erase(found);
}

bool DiskStore::busy() const {
    const std::lock_guard lock(mutex_);
    return unwritten_bytes_ > most_unwritten_bytes;
}

uint64_t DiskStore::bytes() const {
    const std::lock_guard lock(mutex_);
    return bytes_;
}

void DiskStore::work() {
    std::unique_lock lock(mutex_);
    for (;;) {
        changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
        if (jobs_.empty()) return;
        Job job = std::move(jobs_.front());
        jobs_.pop_front();
        lock.unlock();
        const bool done = perform(job);
        lock.lock();
        if (!job.payload) continue;
        unwritten_bytes_ -= job.payload->size();
        const auto found = index_.find(job.name);
        if (found == index_.end() || found->second->unwritten != job.payload) continue;
        found->second->unwritten.reset();
        if (!done) forget(job.name);
    }
}

bool DiskStore::perform(Job& job) {
    const fs::path path = fs::path(folder_) / job.name;
    try {
        if (!job.payload) return fs::remove(path);
        job.header.payload_bytes = job.payload->size();
        job.header.checksum = job.header.checksum_with(*job.payload);
        AtomicFile file(path.string(), OutputFile::Access::owner_only);
        file.write(std::as_bytes(std::span(&job.header, 1)));
        file.write(*job.payload);
        file.commit();
        warned_ = false;
        return true;
    } catch (const std::exception& error) {
        if (!std::exchange(warned_, true)) log::warning("prompts are not being saved to disk: {}", error.what());
        return false;
    }
}

}  // namespace quern
