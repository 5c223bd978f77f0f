// Clang puts each source's kernels into its object file, as a bundle with code for every architecture, and announces
// them to functions of AMD's runtime when the plug-in is loaded. Those functions are defined here instead, and only
// take notes, so that the plug-in does not link against that runtime.

#include "backends/hip/modules.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backends/hip/queue.h"
#include "base/fail.h"

namespace quern::gpu {
namespace {

struct Bundle {
    struct Kernel {
        const void* address;
        const char* name;
    };

    const char* image = nullptr;
    std::vector<Kernel> kernels;
};

/// It is filled by other files' static initialisers.
std::deque<Bundle>& bundles() {
    static std::deque<Bundle> announced;
    return announced;
}

/// The layout is that of Clang's offload bundler: a magic string, a count, and for each target the offset and size of
/// its code and the length of its name, and then that name.
std::string_view code_for(const Bundle& bundle, std::string_view architecture) {
    constexpr std::string_view magic = "__CLANG_OFFLOAD_BUNDLE__";
    if (std::string_view(bundle.image, magic.size()) != magic)
        fail("the HIP kernels must be built without compression");
    const char* place = bundle.image + magic.size();
    const auto take_number = [&] {
        uint64_t number = 0;
        std::memcpy(&number, std::exchange(place, place + sizeof number), sizeof number);
        return number;
    };
    for (uint64_t left = take_number(); left > 0; --left) {
        const uint64_t offset = take_number();
        const uint64_t bytes = take_number();
        const uint64_t name_bytes = take_number();
        const std::string_view target(std::exchange(place, place + name_bytes), name_bytes);
        if (target.ends_with(architecture)) return {bundle.image + offset, bytes};
    }
    fail("the HIP kernels were not compiled for {}", architecture);
}

using Functions = std::unordered_map<const void*, hip::Function_t>;
std::mutex functions_mutex;
std::map<int, Functions> functions_by_device;
/// The runtime may read a module's code at any later time.
std::deque<std::string> loaded_code;

int current_device() {
    int device = 0;
    check(hip::GetDevice(&device), "asking for the current device");
    return device;
}

hip::Function_t function_of(const void* kernel) {
    const int device = current_device();
    const std::lock_guard lock(functions_mutex);
    return functions_by_device.at(device).at(kernel);
}

}  // namespace

void load_kernels(std::string_view architecture) {
    const int device = current_device();
    const std::lock_guard lock(functions_mutex);
    Functions functions;
    for (const Bundle& bundle : bundles()) {
        // Given an address within the plug-in, the runtime would reopen that file, and fail if its path has a space.
        const std::string& code = loaded_code.emplace_back(code_for(bundle, architecture));
        hip::Module_t module = nullptr;
        check(hip::ModuleLoadData(&module, code.data()), "loading the kernels");
        for (const Bundle::Kernel& kernel : bundle.kernels)
            check(hip::ModuleGetFunction(&functions[kernel.address], module, kernel.name), kernel.name);
    }
    functions_by_device[device] = std::move(functions);
}

void start_function(const void* kernel, const Launch& call, Queue& queue) {
    void* arguments[]{const_cast<std::byte*>(call.argument_storage)};
    check(hip::ModuleLaunchKernel(function_of(kernel), call.grid.x, call.grid.y, call.grid.z, call.threads, 1, 1,
                                  call.shared_bytes, queue.stream, arguments, nullptr),
          call.name);
}

extern "C" {

struct BundleWrapper {
    uint32_t magic;
    uint32_t version;
    const char* image;
};

void* __hipRegisterFatBinary(const BundleWrapper* wrapper) {
    bundles().push_back({wrapper->image});
    return &bundles().back();
}

void __hipRegisterFunction(void* bundle, const void* address, char* /*name_again*/, const char* name,
                           int /*thread_limit*/, void*, void*, void*, void*, int*) {
    static_cast<Bundle*>(bundle)->kernels.push_back({address, name});
}

void __hipUnregisterFatBinary(void* /*bundle*/) {}

// Clang's code for the syntax `kernel<<<...>>>` refers to these two. Quern does not use that syntax.
int __hipPopCallConfiguration(KernelExtent* /*grid*/, KernelExtent* /*block*/, size_t* /*shared_bytes*/,
                              void** /*stream*/) {
    std::abort();
}

int hipLaunchKernel(const void* /*kernel*/, KernelExtent /*grid*/, KernelExtent /*block*/, void** /*arguments*/,
                    size_t /*shared_bytes*/, void* /*stream*/) {
    std::abort();
}
}

}  // namespace quern::gpu
