#include "base/mapped_file.h"

#include <fstream>

#include "base/system_error.h"

namespace quern {

void MappedFile::read(std::span<const std::byte> part, std::byte* destination) const {
    std::ifstream file(path_, std::ios::binary);
    file.seekg(part.data() - bytes_.data());
    if (!file.read(reinterpret_cast<char*>(destination), std::ssize(part))) fail_system_call("read", path_);
}

}  // namespace quern
