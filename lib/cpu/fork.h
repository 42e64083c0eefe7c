// Keeps the CPU back end usable in the child of a fork(), which has none of its parent's threads.
#pragma once

#include <shared_mutex>

namespace stepfuse::cpu {

// Says that the calling thread leads a pool of OpenMP's. A child would wait for that pool for ever,
// so it is ended when this thread forks, and each process starts another when it needs one.
void note_thread_pool();

// A fork waits until these are released, so that a child inherits no lock that is held under one.
[[nodiscard]] std::shared_lock<std::shared_mutex> delay_fork();

}  // namespace stepfuse::cpu
