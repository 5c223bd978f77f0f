#include "backends/hip/api.h"

#include <string>

#include "base/dynamic_library.h"
#include "base/fail.h"

namespace quern::gpu::hip {
namespace {

// The newer comes first, since the older may not know a recent card.
#ifdef _WIN32
constexpr const char* library_names[]{"amdhip64_7.dll", "amdhip64_6.dll"};
constexpr const char* remedy = "AMD's graphics driver (Adrenalin or PRO) installs it";
#else
constexpr const char* library_names[]{"libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.7", "libamdhip64.so.6",
                                      "/opt/rocm/lib/libamdhip64.so.6"};
constexpr const char* remedy = "it comes with ROCm 6 or 7";
#endif

std::string find_library() {
    std::string failures;
    for (const char* name : library_names) {
        try {
            load_symbol(name, "hipGetDeviceCount");
            return name;
        } catch (const Error& error) {
            failures += fmt::format("{}{}", failures.empty() ? "" : "; ", error.what());
        }
    }
    fail("AMD's HIP runtime cannot be loaded; {} ({})", remedy, failures);
}

bool bind_calls() {
    const std::string library = find_library();
#define QUERN_BIND_CALL(name, ...) name = reinterpret_cast<decltype(name)>(load_symbol(library, "hip" #name))
    QUERN_HIP_CALLS(QUERN_BIND_CALL);
    QUERN_BIND_CALL(GetErrorString, Status);
#undef QUERN_BIND_CALL
    return true;
}

}  // namespace

void load_runtime() {
    [[maybe_unused]] static const bool bound = bind_calls();
}

}  // namespace quern::gpu::hip
