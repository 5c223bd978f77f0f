#include "base/files.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <utility>

#include "base/posix/descriptor.h"

namespace quern {

std::string read_file(const std::string& path) {
    const InputDescriptor file(path);
    std::string contents;
    std::array<char, 1 << 16> chunk{};
    for (;;) {
        const ssize_t count = ::read(file.number(), chunk.data(), chunk.size());
        if (count == 0) return contents;
        if (count > 0) {
            contents.append(chunk.data(), static_cast<size_t>(count));
        } else if (errno != EINTR) {
            fail_system_call("read", path);
        }
    }
}

OutputFile::OutputFile(std::string path, Access access)
    : path_(std::move(path)),
      handle_(
          ::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, access == Access::shared ? 0666 : 0600)) {
    if (handle_ < 0) fail_system_call("create", path_);
}

OutputFile::~OutputFile() {
    ::close(static_cast<int>(handle_));
}

uint64_t OutputFile::size() const {
    struct stat status {};
    if (::fstat(static_cast<int>(handle_), &status) != 0) fail_system_call("inspect", path_);
    return static_cast<uint64_t>(status.st_size);
}

void OutputFile::write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
        const ssize_t count = ::write(static_cast<int>(handle_), bytes.data(), bytes.size());
        if (count >= 0) {
            bytes = bytes.subspan(static_cast<size_t>(count));
        } else if (errno != EINTR) {
            fail_system_call("write", path_);
        }
    }
}

void OutputFile::clear() {
    if (::ftruncate(static_cast<int>(handle_), 0) != 0) fail_system_call("empty", path_);
}

void OutputFile::sync() {
    if (::fsync(static_cast<int>(handle_)) != 0) fail_system_call("write", path_);
}

bool OutputFile::try_lock() {
    if (::flock(static_cast<int>(handle_), LOCK_EX | LOCK_NB) == 0) return true;
    if (errno != EWOULDBLOCK) fail_system_call("lock", path_);
    return false;
}

}  // namespace quern
