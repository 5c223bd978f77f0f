#pragma once

#include <windows.h>

#include <memory>
#include <string_view>
#include <system_error>

#include "base/fail.h"

/// The program's manifest makes UTF-8 the code page, so the narrow functions of Windows take Quern's strings.
namespace quern {

using OwnedHandle = std::unique_ptr<void, decltype(&CloseHandle)>;

inline constexpr DWORD share_all = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

[[noreturn]] inline void fail_windows_call(std::string_view action, std::string_view path) {
    const auto code = static_cast<int>(GetLastError());
    fail("cannot {} {}: {}", action, path, std::system_category().message(code));
}

inline OwnedHandle open_for_reading(const std::string& path) {
    HANDLE file =
        CreateFileA(path.c_str(), GENERIC_READ, share_all, nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
    if (file == INVALID_HANDLE_VALUE) fail_windows_call("open", path);
    return {file, CloseHandle};
}

inline HANDLE as_handle(intptr_t number) {
    return reinterpret_cast<HANDLE>(number);
}

}  // namespace quern
