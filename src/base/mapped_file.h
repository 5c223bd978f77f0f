#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace quern {

/// A whole file, mapped for reading. Paths are UTF-8 everywhere in Quern.
class MappedFile {
public:
    explicit MappedFile(const std::string& path);
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;
    ~MappedFile();

    std::span<const std::byte> bytes() const { return bytes_; }
    std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

    /// Fills `destination` with a part of bytes() by plain reads, for file systems on which mapping is slow.
    void read(std::span<const std::byte> part, std::byte* destination) const;

    /// Asks the system to start reading a part of bytes().
    static void prefetch(std::span<const std::byte> part);
    /// Takes a part of bytes() out of this process's resident memory. It can still be read.
    static void evict(std::span<const std::byte> part);

private:
    std::string path_;
    std::span<const std::byte> bytes_;
};

}  // namespace quern
