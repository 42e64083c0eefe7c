// How ranks first meet: each connects to rank 0. Both sides give up when the watchdog is overdue.
#pragma once

#include <string>
#include <vector>

#include "distributed/assignment.h"
#include "distributed/connection.h"
#include "distributed/team.h"
#include "distributed/watchdog.h"

namespace trainer {

struct Peer {
  int rank = 0;
  Connection connection;
};

// Rank 0's side. Returns the other ranks, in order.
std::vector<Peer> admit_ranks(const std::vector<Descriptor>& listeners, int ranks, const JobId& job,
                              const Watchdog& watchdog);

// Every other rank's side. Returns rank 0, once all have joined.
Peer join_rank_zero(const Address& address, const Placement& placement, const JobId& job,
                    const Watchdog& watchdog);

// "rank 2", "ranks 1, 3", or the first few and a count of the rest.
std::string ranks_text(const std::vector<int>& ranks);

}  // namespace trainer
