#include "base/system.h"

#include <winsock2.h>

#include <fcntl.h>
#include <io.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/dynamic_library.h"
#include "base/host_memory.h"
#include "base/windows/handle.h"

namespace quern {
namespace {

std::string known_folder(const char* override_variable, const char* standard) {
    if (auto folder = environment_variable(override_variable)) return *folder;
    if (auto folder = environment_variable(standard)) return *folder;
    fail("cannot find the user's folders; set {}", standard);
}

}  // namespace

void unset_environment_variable(const char* name) {
    _putenv_s(name, "");
}

std::string system_description() {
    return "Windows x86_64";
}

std::string home_folder() {
    return known_folder("USERPROFILE", "USERPROFILE");
}

std::string user_cache_folder() {
    // Hugging Face's cache is there on Windows too.
    return environment_variable("XDG_CACHE_HOME").value_or(home_folder() + "/.cache");
}

std::string user_config_folder() {
    return known_folder("XDG_CONFIG_HOME", "APPDATA");
}

double processor_seconds() {
    std::array<FILETIME, 4> times{};
    GetProcessTimes(GetCurrentProcess(), &times[0], &times[1], &times[2], &times[3]);
    return 1e-7 * (0x1p32 * (times[2].dwHighDateTime + times[3].dwHighDateTime) + times[2].dwLowDateTime +
                   times[3].dwLowDateTime);
}

bool is_terminal(StandardStream stream) {
    DWORD mode = 0;
    return GetConsoleMode(as_handle(_get_osfhandle(static_cast<int>(stream))), &mode) != 0;
}

void prepare_process() {
    SetConsoleCP(CP_UTF8);
    SetConsoleOutputCP(CP_UTF8);
    for (const int stream : {1, 2}) {
        DWORD mode = 0;
        HANDLE console = as_handle(_get_osfhandle(stream));
        if (GetConsoleMode(console, &mode) != 0) SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
        _setmode(stream, _O_BINARY);
    }
    // It is buffered when it is not a console.
    std::setvbuf(stderr, nullptr, _IONBF, 0);
}

bool is_closed_by_peer(intptr_t socket) {
    WSAPOLLFD watched{static_cast<SOCKET>(socket), POLLRDNORM, 0};
    char next = 0;
    return WSAPoll(&watched, 1, 0) > 0 &&
           ((watched.revents & (POLLHUP | POLLERR)) != 0 || recv(watched.fd, &next, 1, MSG_PEEK) == 0);
}

// Windows has no such limit.
void raise_open_file_limit() {}

int32_t usable_threads() {
    return std::max(1, static_cast<int32_t>(std::thread::hardware_concurrency()));
}

int32_t physical_cores() {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(nullptr, &bytes);
    std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
    if (GetLogicalProcessorInformation(parts.data(), &bytes) == 0) fail_windows_call("count", "the cores");
    return std::clamp(static_cast<int32_t>(std::ranges::count(parts, RelationProcessorCore,
                                                              &SYSTEM_LOGICAL_PROCESSOR_INFORMATION::Relationship)),
                      1, usable_threads());
}

HostMemorySize host_memory_size(const std::string& /*root_folder*/) {
    MEMORYSTATUSEX status{sizeof(MEMORYSTATUSEX)};
    if (GlobalMemoryStatusEx(&status) == 0) fail_windows_call("read the size of", "memory");
    return {status.ullTotalPhys, status.ullAvailPhys};
}

void FreeHostBlock::operator()(std::byte* block) const {
    _aligned_free(block);
}

HostBlock allocate_host_block(uint64_t bytes, uint64_t alignment) {
    void* block = _aligned_malloc(std::max<uint64_t>(bytes, 1), alignment);
    if (block == nullptr) fail("out of host memory: cannot allocate {} bytes", bytes);
    return HostBlock(static_cast<std::byte*>(block));
}

void lock_host_memory(std::byte* start, uint64_t bytes) {
    SIZE_T least = 0;
    SIZE_T most = 0;
    GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most);
    if (SetProcessWorkingSetSize(GetCurrentProcess(), least + bytes, most + bytes) == 0 ||
        VirtualLock(start, bytes) == 0)
        fail("cannot lock {} bytes in memory; leave out --mlock", bytes);
}

std::string executable_path() {
    std::vector<char> path(32768);
    return {path.data(), GetModuleFileNameA(nullptr, path.data(), static_cast<DWORD>(path.size()))};
}

std::string plugin_path(std::string_view name) {
    return (std::filesystem::path(executable_path()).parent_path() / fmt::format("libquern-{}.dll", name)).string();
}

void* load_symbol(const std::string& path, const char* symbol) {
    HMODULE library = LoadLibraryA(path.c_str());
    if (library == nullptr) fail_windows_call("load", path);
    auto* address = reinterpret_cast<void*>(GetProcAddress(library, symbol));
    if (address == nullptr) fail("{} does not export {}", path, symbol);
    return address;
}

}  // namespace quern
