#include "base/dynamic_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <filesystem>

#include "base/fail.h"

namespace quern {

std::string executable_path() {
    std::array<char, PATH_MAX> buffer{};
    const ssize_t length = readlink("/proc/self/exe", buffer.data(), buffer.size());
    if (length < 0) fail("cannot find the running program: {}", std::strerror(errno));
    return {buffer.data(), static_cast<size_t>(length)};
}

std::string plugin_path(std::string_view name) {
    const std::filesystem::path folder = std::filesystem::path(executable_path()).parent_path();
    const std::string file = fmt::format("libquern-{}.so", name);
    const std::filesystem::path installed = folder.parent_path() / "lib" / "quern" / file;
    return (std::filesystem::exists(installed) ? installed : folder / file).string();
}

void* load_symbol(const std::string& path, const char* symbol) {
    // Never closed: GPU runtimes start threads and register exit handlers that outlive their devices.
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) fail("{}", dlerror());
    void* address = dlsym(library, symbol);
    if (address == nullptr) fail("{} does not export {}", path, symbol);
    return address;
}

}  // namespace quern
