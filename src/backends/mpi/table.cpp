#include <mpi.h>

#include <csignal>
#include <deque>

#include "device/group/mpi_table.h"

namespace quern::cluster {
namespace {

std::deque<MPI_Request> sends;

bool start(Ranks* ranks) {
    // MPICH's launcher sends it when another rank has died. This one must live to say so.
    std::signal(SIGUSR1, SIG_IGN);
    int provided = 0;
    MPI_Comm machine = MPI_COMM_NULL;
    return MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided) == MPI_SUCCESS &&
           MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN) == MPI_SUCCESS &&
           MPI_Comm_size(MPI_COMM_WORLD, &ranks->size) == MPI_SUCCESS &&
           MPI_Comm_rank(MPI_COMM_WORLD, &ranks->rank) == MPI_SUCCESS &&
           MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine) == MPI_SUCCESS &&
           MPI_Comm_rank(machine, &ranks->local) == MPI_SUCCESS;
}

bool send(int32_t rank, const std::byte* bytes, int32_t count) {
    return MPI_Isend(bytes, count, MPI_BYTE, rank, 0, MPI_COMM_WORLD, &sends.emplace_back()) == MPI_SUCCESS;
}

bool progress(int32_t* completed) {
    for (int done = 0; !sends.empty(); sends.pop_front(), ++*completed) {
        if (MPI_Test(&sends.front(), &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
        if (done == 0) break;
    }
    return true;
}

bool probe(int32_t* rank, int32_t* count) {
    int arrived = 0;
    MPI_Status status;
    *count = -1;
    if (MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &arrived, &status) != MPI_SUCCESS) return false;
    *rank = status.MPI_SOURCE;
    return arrived == 0 || MPI_Get_count(&status, MPI_BYTE, count) == MPI_SUCCESS;
}

/// A blocking receive would wait for ever if the sender died in mid-message.
bool receive(int32_t rank, std::byte* bytes, int32_t count) {
    constexpr double most_seconds = 6;
    MPI_Request request = MPI_REQUEST_NULL;
    int done = 0;
    if (MPI_Irecv(bytes, count, MPI_BYTE, rank, 0, MPI_COMM_WORLD, &request) != MPI_SUCCESS) return false;
    for (const double first = MPI_Wtime(); done == 0 && MPI_Wtime() - first < most_seconds;) {
        if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
    }
    return done != 0;
}

}  // namespace
}  // namespace quern::cluster

extern "C" __attribute__((visibility("default"))) const quern::cluster::MpiTable* quern_mpi_table_1() {
    using namespace quern::cluster;
    static const MpiTable table{start, send, progress, probe, receive, [] { MPI_Finalize(); }};
    return &table;
}
