// How ranks find each other: rank 0 listens, and every other rank connects to it.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "distributed/environment.h"
#include "distributed/watchdog.h"

namespace trainer {

class Connection;
struct EventLoop;

// By the rank at the other end.
using Connections = std::map<int, std::shared_ptr<Connection>>;

// Runs the loop until all ranks have joined, and fails when the watchdog is overdue. The caller
// must give the connections its own handlers before it runs the loop again.
Connections rendezvous(EventLoop& loop, const TeamOptions& options, const Assignment& assignment,
                       Watchdog& watchdog);

// Returns rank 0's address on every rank. It loads, starts and finalises the launcher's own MPI
// library, so a process can call it only once.
std::string mpi_broadcast(const Assignment& assignment, std::string address);

// A socket that listens at a free port on loopback, for rank 0 to inherit.
struct Listener {
  int descriptor;
  Address address;
};
Listener listen_on_loopback();

// On Debian a machine resolves its own name to loopback, so it cannot tell at which address other
// machines reach it. Only then does rank 0 listen on every interface.
bool needs_every_interface(const std::string& host, const std::vector<std::string>& its_addresses,
                           bool for_other_machines);

// "rank 2", "ranks 1, 3", or the first few and a count of the rest.
std::string ranks_text(const std::vector<int>& ranks);

}  // namespace trainer
