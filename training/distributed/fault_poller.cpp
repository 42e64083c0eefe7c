#include "distributed/fault_poller.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

namespace trainer {
namespace {

constexpr std::chrono::milliseconds kInterval{100};
// A rank that dies breaks its links too. The team can name that rank, so it gets to speak first.
constexpr std::chrono::milliseconds kHeadStart{1000};

// False if it was cut short.
bool sleep_for(std::chrono::milliseconds duration, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

FaultPoller::FaultPoller(Team& team, Poll poll)
    : team_(team),
      poll_(std::move(poll)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void FaultPoller::watch(const std::stop_token& stop) {
  while (sleep_for(kInterval, stop)) {
    if (const std::optional<std::string> fault = poll_()) {
      if (sleep_for(kHeadStart, stop)) team_.report_fault(*fault);
      return;
    }
  }
}

}  // namespace trainer
