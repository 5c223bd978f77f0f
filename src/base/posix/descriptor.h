#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string>

#include "base/system_error.h"

namespace quern {

/// A POSIX file descriptor for reading, closed with its scope.
class InputDescriptor {
public:
    explicit InputDescriptor(const std::string& path, int flags = 0)
        : number_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | flags)) {
        if (number_ < 0) fail_system_call("open", path);
    }
    InputDescriptor(const InputDescriptor&) = delete;
    InputDescriptor& operator=(const InputDescriptor&) = delete;
    ~InputDescriptor() { ::close(number_); }

    int number() const { return number_; }

private:
    int number_;
};

}  // namespace quern
