#pragma once

#include <cstddef>
#include <cstdint>

/// What the MPI plug-in exports, so that the program starts where there is no MPI. One thread makes every call.
namespace quern::cluster {

inline constexpr const char* mpi_entry_point = "quern_mpi_table_1";

struct Ranks {
    int32_t size = 1;
    int32_t rank = 0;
    int32_t local = 0;
};

/// Each returns false on failure.
struct MpiTable {
    bool (*start)(Ranks* ranks);
    /// The bytes stay alive until `progress` says that they have gone.
    bool (*send)(int32_t rank, const std::byte* bytes, int32_t count);
    /// How many of the oldest sends have completed since the last call.
    bool (*progress)(int32_t* completed);
    /// `count` is negative if nothing has arrived. Otherwise `receive` must follow.
    bool (*probe)(int32_t* rank, int32_t* count);
    bool (*receive)(int32_t rank, std::byte* bytes, int32_t count);
    void (*stop)();
};

}  // namespace quern::cluster
