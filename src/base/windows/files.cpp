#include "base/files.h"

#include <algorithm>
#include <array>

#include "base/mapped_file.h"
#include "base/windows/handle.h"

namespace quern {

std::string read_file(const std::string& path) {
    const OwnedHandle file = open_for_reading(path);
    std::string contents;
    std::array<char, 1 << 16> chunk{};
    for (DWORD count = 1; count > 0; contents.append(chunk.data(), count)) {
        if (ReadFile(file.get(), chunk.data(), chunk.size(), &count, nullptr) == 0 &&
            GetLastError() != ERROR_BROKEN_PIPE)
            fail_windows_call("read", path);
    }
    return contents;
}

// A user's own folders are private already.
OutputFile::OutputFile(std::string path, Access /*access*/)
    : path_(std::move(path)),
      handle_(reinterpret_cast<intptr_t>(CreateFileA(path_.c_str(), GENERIC_READ | GENERIC_WRITE, share_all, nullptr,
                                                     OPEN_ALWAYS, FILE_ATTRIBUTE_NORMAL, nullptr))) {
    if (as_handle(handle_) == INVALID_HANDLE_VALUE) fail_windows_call("create", path_);
    SetFilePointerEx(as_handle(handle_), {}, nullptr, FILE_END);
}

OutputFile::~OutputFile() {
    CloseHandle(as_handle(handle_));
}

uint64_t OutputFile::size() const {
    LARGE_INTEGER size;
    if (GetFileSizeEx(as_handle(handle_), &size) == 0) fail_windows_call("inspect", path_);
    return size.QuadPart;
}

void OutputFile::write(std::span<const std::byte> bytes) {
    for (DWORD count = 0; !bytes.empty(); bytes = bytes.subspan(count)) {
        if (WriteFile(as_handle(handle_), bytes.data(), static_cast<DWORD>(std::min<size_t>(bytes.size(), 1 << 30)),
                      &count, nullptr) == 0)
            fail_windows_call("write", path_);
    }
}

void OutputFile::clear() {
    if (SetFilePointerEx(as_handle(handle_), {}, nullptr, FILE_BEGIN) == 0 || SetEndOfFile(as_handle(handle_)) == 0)
        fail_windows_call("empty", path_);
}

void OutputFile::sync() {
    if (FlushFileBuffers(as_handle(handle_)) == 0) fail_windows_call("write", path_);
}

bool OutputFile::try_lock() {
    OVERLAPPED start{};
    if (LockFileEx(as_handle(handle_), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &start) != 0)
        return true;
    if (GetLastError() != ERROR_LOCK_VIOLATION) fail_windows_call("lock", path_);
    return false;
}

MappedFile::MappedFile(const std::string& path) : path_(path) {
    if (is_folder(path)) fail("{} is not a regular file", path);
    const OwnedHandle file = open_for_reading(path);
    LARGE_INTEGER size;
    if (GetFileSizeEx(file.get(), &size) == 0) fail_windows_call("inspect", path);
    if (size.QuadPart == 0) return;
    const OwnedHandle mapping(CreateFileMappingA(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
    const void* start = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
    if (start == nullptr) fail_windows_call("map", path);
    bytes_ = {static_cast<const std::byte*>(start), static_cast<size_t>(size.QuadPart)};
}

MappedFile::~MappedFile() {
    if (!bytes_.empty()) UnmapViewOfFile(bytes_.data());
}

void MappedFile::prefetch(std::span<const std::byte> part) {
    WIN32_MEMORY_RANGE_ENTRY range{const_cast<std::byte*>(part.data()), part.size()};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

void MappedFile::evict(std::span<const std::byte> part) {
    // Unlocking what is not locked takes it out of the working set.
    VirtualUnlock(const_cast<std::byte*>(part.data()), part.size());
}

}  // namespace quern
