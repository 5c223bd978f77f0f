// A plug-in that is the one at QUERN_REAL_PLUGIN, except that it loads no weights. A card that does no work never reads
// them, and packing them would be nine tenths of a run.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "device/plugin_table.h"

extern "C" const quern::plugin::Table* quern_backend_table() {
    static const quern::plugin::Table table = [] {
        void* real = dlopen(std::getenv("QUERN_REAL_PLUGIN"), RTLD_NOW);
        if (real == nullptr) {
            std::fprintf(stderr, "%s\n", dlerror());
            std::abort();
        }
        quern::plugin::Table copy =
            *reinterpret_cast<quern::plugin::EntryPoint>(dlsym(real, quern::plugin::entry_point))();
        copy.calls[quern::DeviceCalls::index_of<&quern::Device::load_matrix>()] = [](auto...) { return true; };
        return copy;
    }();
    return &table;
}
