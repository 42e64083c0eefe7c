#include "cpu/fork.h"

#include <omp.h>
#include <pthread.h>

#include <mutex>
#include <utility>

namespace stepfuse::cpu {
namespace {

// Only a pool that has worked for us is ended. Any other may be left from an earlier fork, and
// ending it would wait for threads that do not exist.
thread_local bool leads_pool = false;

std::mutex gate;  // held across a fork, so that a stream of new delays cannot starve it
std::shared_mutex delays;

void before_fork() {
  gate.lock();
  const std::scoped_lock none_left(delays);
  if (std::exchange(leads_pool, false)) omp_pause_resource_all(omp_pause_soft);
}

void after_fork() { gate.unlock(); }

[[gnu::constructor]] void register_handlers() {
  pthread_atfork(before_fork, after_fork, after_fork);
}

}  // namespace

void note_thread_pool() {
  if (omp_get_max_threads() > 1) leads_pool = true;
}

std::shared_lock<std::shared_mutex> delay_fork() {
  const std::scoped_lock open(gate);
  return std::shared_lock(delays);
}

}  // namespace stepfuse::cpu
