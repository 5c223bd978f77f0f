// Stands in for AMD's HIP runtime and one card, so that the plug-in's host code can run. It checks how it is called and
// keeps count, but runs no kernel. It includes none of the plug-in's declarations. Its environment:
//
//   STAND_IN_ARCHITECTURE   the card's, such as gfx1201
//   STAND_IN_LANES          of a wave; 32 unless given
//   STAND_IN_DRIVER_MIB     what the first stream takes of the card's memory
//   STAND_IN_FAILING        a call that always fails, such as hipGraphInstantiate
//   STAND_IN_REPORT         a file that gets a line for each launch of a kernel or a graph, and for each misuse

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

namespace {

enum Status : int {
    success = 0,
    invalid_value = 1,
    out_of_memory = 2,
    no_binary = 209,
    not_found = 500,
    unknown = 999
};

constexpr size_t card_bytes = size_t{16} << 30;
constexpr size_t shared_bytes_of_block = 65536;

struct Graph {
    int kernels = 0;
};
struct Stream {
    /// Set while it captures.
    Graph* graph = nullptr;
    /// As in AMD's runtime, a capture that fails at its end leaves the stream unusable.
    bool invalidated = false;
};
struct Event {
    bool timed = false;
    bool recorded = false;
};
struct Module {
    std::string_view code;
};

std::string setting(const char* name, const char* otherwise = "") {
    const char* value = std::getenv(("STAND_IN_" + std::string(name)).c_str());
    return value != nullptr ? value : otherwise;
}

struct Card {
    std::recursive_mutex mutex;
    std::map<const char*, size_t> blocks;
    size_t used_bytes = 0;
    bool has_streams = false;
    std::ofstream report{setting("REPORT"), std::ios::app};
};

/// Never destroyed, since the program frees memory as it exits.
Card& card() {
    static Card& only = *new Card;
    return only;
}

void report(const std::string& line) {
    const std::lock_guard lock(card().mutex);
    card().report << line << std::endl;
}

Status misuse(const std::string& what) {
    report("misuse: " + what);
    return invalid_value;
}

bool fails(const char* call) {
    return setting("FAILING") == call;
}

/// Whether the range begins in one of the card's blocks and ends past it.
bool overruns(const void* start, size_t bytes) {
    const std::lock_guard lock(card().mutex);
    const auto* first = static_cast<const char*>(start);
    auto block = card().blocks.upper_bound(first);
    if (block == card().blocks.begin()) return false;
    --block;
    const char* end = block->first + block->second;
    return first < end && first + bytes > end;
}

template <class Value>
void put(char* properties, size_t offset, Value value) {
    std::memcpy(properties + offset, &value, sizeof value);
}

template <class Value>
Value get(const char* bytes, size_t offset) {
    Value value{};
    std::memcpy(&value, bytes + offset, sizeof value);
    return value;
}

template <class Value>
Status give(Value* result, Value value) {
    *result = value;
    return success;
}

template <class Object>
Status destroy(Object* object) {
    delete object;
    return success;
}

}  // namespace

// clang-format off
EXPORTED const char* hipGetErrorString(Status status) { return status == out_of_memory ? "out of memory" : "the stand-in refused"; }
EXPORTED Status hipGetLastError() { return success; }
EXPORTED Status hipDriverGetVersion(int* version) { return give(version, 60400000); }
EXPORTED Status hipGetDeviceCount(int* count) { return give(count, 1); }
EXPORTED Status hipGetDevice(int* device) { return give(device, 0); }
EXPORTED Status hipSetDevice(int device) { return device == 0 ? success : misuse("a device that does not exist"); }
EXPORTED Status hipDeviceCanAccessPeer(int* possible, int, int) { return give(possible, 0); }
EXPORTED Status hipDeviceEnablePeerAccess(int, unsigned) { return misuse("peer access that was not offered"); }
EXPORTED Status hipHostMalloc(void** block, size_t bytes, unsigned) { return give(block, std::calloc(bytes, 1)); }
EXPORTED Status hipHostFree(void* block) { std::free(block); return success; }
EXPORTED Status hipStreamDestroy(Stream* stream) { return destroy(stream); }
EXPORTED Status hipEventCreateWithFlags(Event** event, unsigned flags) { return give(event, new Event{(flags & 2) == 0}); }
EXPORTED Status hipEventDestroy(Event* event) { return destroy(event); }
EXPORTED Status hipEventRecord(Event* event, Stream* stream) { return stream->graph == nullptr ? give(&event->recorded, true) : misuse("an event in a capture"); }
EXPORTED Status hipEventSynchronize(Event* event) { return event->recorded ? success : misuse("waiting for an event that was never recorded"); }
EXPORTED Status hipStreamWaitEvent(Stream*, Event* event, unsigned) { return hipEventSynchronize(event); }
EXPORTED Status hipEventElapsedTime(float* milliseconds, Event* from, Event* to) { return from->timed && to->timed ? give(milliseconds, 1.0F) : misuse("timing an event without timing"); }
EXPORTED Status hipGraphInstantiate(Graph** executable, Graph* graph, void*, char*, size_t) { return fails(__func__) ? unknown : give(executable, new Graph(*graph)); }
EXPORTED Status hipGraphDestroy(Graph* graph) { return destroy(graph); }
EXPORTED Status hipGraphExecDestroy(Graph* executable) { return destroy(executable); }
// clang-format on

/// The offsets are those of `hipDeviceProp_tR0600` in the headers of HIP 6.4 and 7.1.
EXPORTED Status hipGetDevicePropertiesR0600(char* properties, int /*device*/) {
    std::memset(properties, 0, 1472);
    std::string_view("Stand-in Radeon").copy(properties, 255);
    put(properties, 296, shared_bytes_of_block);
    put(properties, 308, std::stoi(setting("LANES", "32")));
    put(properties, 388, 32);    // multiProcessorCount
    put(properties, 584, 0x2b);  // pciBusID
    (setting("ARCHITECTURE") + ":xnack-").copy(properties + 1160, 255);
    return success;
}

EXPORTED Status hipMemGetInfo(size_t* free, size_t* total) {
    const std::lock_guard lock(card().mutex);
    *total = card_bytes;
    return give(free, card_bytes - card().used_bytes);
}

EXPORTED Status hipMalloc(void** block, size_t bytes) {
    const std::lock_guard lock(card().mutex);
    if (bytes > card_bytes - card().used_bytes) return out_of_memory;
    *block = std::calloc(bytes, 1);
    card().blocks[static_cast<char*>(*block)] = bytes;
    card().used_bytes += bytes;
    return success;
}

EXPORTED Status hipFree(void* block) {
    const std::lock_guard lock(card().mutex);
    const auto freed = card().blocks.extract(static_cast<char*>(block));
    if (freed.empty()) return misuse("freeing what is not a block of the card");
    card().used_bytes -= freed.mapped();
    std::free(block);
    return success;
}

EXPORTED Status hipMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/, Stream* stream) {
    if (overruns(to, bytes) || overruns(from, bytes)) return misuse("a copy past the end of a block");
    if (stream->graph != nullptr) return misuse("a copy in a capture");
    std::memmove(to, from, bytes);
    return success;
}

EXPORTED Status hipStreamCreateWithFlags(Stream** stream, unsigned /*flags*/) {
    const std::lock_guard lock(card().mutex);
    if (!card().has_streams) card().used_bytes += static_cast<size_t>(std::stoi(setting("DRIVER_MIB", "0"))) << 20;
    card().has_streams = true;
    return give(stream, new Stream);
}

EXPORTED Status hipStreamBeginCapture(Stream* stream, int /*mode*/) {
    if (stream->graph != nullptr) return misuse("a capture within a capture");
    return fails(__func__) ? unknown : give(&stream->graph, new Graph);
}

EXPORTED Status hipStreamEndCapture(Stream* stream, Graph** graph) {
    if (stream->graph == nullptr) return misuse("ending a capture that never began");
    *graph = stream->graph;
    stream->graph = nullptr;
    stream->invalidated = fails(__func__);
    return stream->invalidated ? unknown : success;
}

EXPORTED Status hipGraphLaunch(Graph* executable, Stream* stream) {
    if (stream->graph != nullptr) return misuse("a graph in a capture");
    if (fails(__func__)) return unknown;
    report("graph " + std::to_string(executable->kernels));
    return success;
}

/// `image` is an ELF file, which ends with its table of sections.
EXPORTED Status hipModuleLoadData(Module** module, const char* image) {
    if (std::string_view(image, 4) != "\177ELF") return misuse("an image that is no code object");
    const std::string_view code(image,
                                get<uint64_t>(image, 40) + size_t{get<uint16_t>(image, 58)} * get<uint16_t>(image, 60));
    const bool fits = code.find("amdgcn-amd-amdhsa--" + setting("ARCHITECTURE")) != std::string_view::npos;
    return fits ? give(module, new Module{code}) : no_binary;
}

/// Each kernel has a descriptor, whose symbol is its name and ".kd".
EXPORTED Status hipModuleGetFunction(const char** function, Module* module, const char* name) {
    const size_t symbol = module->code.find(name + std::string(".kd"));
    return symbol != std::string_view::npos ? give(function, module->code.data() + symbol) : not_found;
}

EXPORTED Status hipModuleLaunchKernel(const char* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                      Stream* stream, void** arguments, void** extra) {
    if (stream->invalidated) return misuse("a launch on an invalidated stream");
    const unsigned threads = block_x * block_y * block_z;
    if (function == nullptr || arguments == nullptr || extra != nullptr) return misuse("a launch that lacks a part");
    if (std::min({grid_x, grid_y, grid_z, threads}) == 0) return misuse("an empty launch");
    if (threads > 1024 || shared_bytes > shared_bytes_of_block) return misuse("a block that is too large");
    if (stream->graph != nullptr) return give(&stream->graph->kernels, stream->graph->kernels + 1);
    report("kernel");
    return success;
}
