#pragma once

#include <string>

#include "distributed/environment.h"

namespace trainer {

// Returns rank 0's address on every rank. It loads the launcher's own MPI library, starts it and
// finalises it, so a process can call this only once.
std::string mpi_broadcast(const Assignment& assignment, std::string address);

}  // namespace trainer
