#include "base/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>

#include "base/posix/descriptor.h"

namespace quern {
namespace {

/// Advice is only a hint, so its failure is no error.
void advise(std::span<const std::byte> part, int advice) {
    if (part.empty()) return;
    static const auto page_bytes = static_cast<uintptr_t>(::sysconf(_SC_PAGESIZE));
    const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % page_bytes;
    ::madvise(const_cast<std::byte*>(part.data()) - into_page, part.size() + into_page, advice);
}

}  // namespace

MappedFile::MappedFile(const std::string& path) : path_(path) {
    // Opening a named pipe would otherwise wait for a writer.
    const InputDescriptor file(path, O_NONBLOCK);
    struct stat status {};
    if (::fstat(file.number(), &status) != 0) fail_system_call("inspect", path);
    if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path);
    if (status.st_size == 0) return;
    const auto size = static_cast<size_t>(status.st_size);
    void* start = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(), 0);
    if (start == MAP_FAILED) fail_system_call("map", path);  // NOLINT(performance-no-int-to-ptr)
    bytes_ = {static_cast<const std::byte*>(start), size};
}

MappedFile::~MappedFile() {
    if (!bytes_.empty()) ::munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::prefetch(std::span<const std::byte> part) {
    advise(part, MADV_WILLNEED);
}

void MappedFile::evict(std::span<const std::byte> part) {
    advise(part, MADV_DONTNEED);
}

}  // namespace quern
