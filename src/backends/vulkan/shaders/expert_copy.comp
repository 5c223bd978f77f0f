// Copies experts into a cache or out of it, as in backends/gpu/kernels/expert_cache.cpp.
#version 460
#include "common.glsl"

layout(constant_id = 8) const bool FETCHES = false;

const int PARTS = 5;
const int LOADS = 4;

layout(push_constant) uniform Arguments {
    Address sources[PARTS];
    Address destinations[PARTS];
    Address slots;  ///< a fetch enters them, unless this is 0
    ConstInts moves;
    ConstInts move_count;
    int part_bytes[PARTS];
    int experts;
};

void main() {
    Address source = sources[0];
    Address destination = destinations[0];
    int bytes = part_bytes[0];
    UNROLL for (int i = 1; i < PARTS; ++i) {
        if (i == block_y()) {
            source = sources[i];
            destination = destinations[i];
            bytes = part_bytes[i];
        }
    }
    int count = experts;
    if (FETCHES) count = move_count.at[0];
    const int quads = bytes / 16;
    const int chunks = ceil_div(quads, LOADS * THREADS);
    for (int chunk = block_x(); chunk < count * chunks; chunk += int(gl_NumWorkGroups.x)) {
        const int index = chunk / chunks;
        int from;
        int to = index;
        if (FETCHES) {
            from = moves.at[2 * index];
            to = moves.at[2 * index + 1];
        } else {
            from = ConstInts(slots).at[index];
        }
        if (from < 0) continue;
        const int first = chunk % chunks * LOADS * THREADS + thread();
        uvec4 words[LOADS];
        UNROLL for (int i = 0; i < LOADS; ++i) words[i] = ConstWordQuads(advanced(source, from, bytes)).at[min(first + i * THREADS, quads - 1)];
        UNROLL for (int i = 0; i < LOADS; ++i) {
            if (first + i * THREADS < quads) WordQuads(advanced(destination, to, bytes)).at[first + i * THREADS] = words[i];
        }
    }
    if (!FETCHES || slots == 0 || block_x() > 0 || block_y() > 0) return;
    for (int i = thread(); i < count; i += THREADS) Ints(slots).at[moves.at[2 * i]] = moves.at[2 * i + 1];
}
