#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace quern {

// Both follow links.
bool is_file(const std::string& path);
bool is_folder(const std::string& path);

/// A file's bytes. Pipes work too.
std::string read_file(const std::string& path);

/// A text file as people save it: without its byte-order mark, and with CRLF turned into LF.
std::string read_text_file(const std::string& path);

/// A file open for writing at its end. Every failure is an Error that names the path.
class OutputFile {
public:
    enum class Access { shared, owner_only };

    /// Creates the file if need be, and keeps what it holds.
    explicit OutputFile(std::string path, Access access = Access::shared);
    OutputFile(const OutputFile&) = delete;
    OutputFile& operator=(const OutputFile&) = delete;
    ~OutputFile();

    const std::string& path() const { return path_; }
    uint64_t size() const;
    void write(std::span<const std::byte> bytes);
    void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
    void clear();
    /// Returns when the contents are on the disk.
    void sync();
    /// Takes the advisory lock (flock) unless another holds it. It is released with the file.
    bool try_lock();

private:
    std::string path_;
    intptr_t handle_;
};

/// A file that appears at its path whole or not at all. Until commit, whatever is there stays as it is.
class AtomicFile {
public:
    explicit AtomicFile(std::string path, OutputFile::Access access = OutputFile::Access::shared);
    AtomicFile(const AtomicFile&) = delete;
    AtomicFile& operator=(const AtomicFile&) = delete;
    ~AtomicFile();

    void write(std::span<const std::byte> bytes) { partial_.write(bytes); }
    void write(std::string_view text) { partial_.write(text); }
    void commit();

private:
    std::string path_;
    OutputFile partial_;
    bool committed_ = false;
};

}  // namespace quern
