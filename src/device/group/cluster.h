#pragma once

#include <memory>

#include "device/group/worker.h"

/// The processes that `mpirun` started. Each has one device of a Group, and rank 0 leads.
namespace quern::cluster {

/// Joins the other ranks, if there are any, for as long as it lives. There is at most one.
class Membership {
public:
    Membership();
    Membership(const Membership&) = delete;
    Membership& operator=(const Membership&) = delete;
    ~Membership();
};

/// 1 without MPI.
int32_t size();
int32_t rank();
/// Among the ranks on this machine.
int32_t local_rank();

std::shared_ptr<group::Mailbox> mailbox();

}  // namespace quern::cluster
