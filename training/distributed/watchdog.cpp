#include "distributed/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "common/text.h"

namespace trainer {
namespace {

constexpr Seconds kTick{0.05};
// A longer tick means that the process was suspended, which is not the activity's doing.
constexpr Seconds kLongestTick{1};

}  // namespace

void exit_rank(int rank, const std::string& reason) {
  std::fputs(formatted("stepfuse-train: rank {}: {}\n", rank, reason).c_str(), stderr);
  std::_Exit(1);
}

Watchdog::Watchdog(int rank, Seconds timeout, std::string activity)
    : rank_(rank),
      timeout_(timeout),
      activity_(std::move(activity)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::begin(const std::string& activity) {
  const std::lock_guard lock(mutex_);
  activity_ = activity;
  spent_ = Seconds(0);
  progressed_ = true;
}

void Watchdog::renew() {
  const std::lock_guard lock(mutex_);
  spent_ = Seconds(0);
}

std::optional<std::string> Watchdog::take_progress() {
  const std::lock_guard lock(mutex_);
  return std::exchange(progressed_, false) ? std::optional(activity_) : std::nullopt;
}

std::string Watchdog::activity() const {
  const std::lock_guard lock(mutex_);
  return activity_;
}

bool Watchdog::overdue() const {
  const std::lock_guard lock(mutex_);
  return spent_ > timeout_;
}

std::string Watchdog::timeout_text() const {
  return formatted("{}: timed out after {:g} s (--timeout)", activity(), timeout_.count());
}

void Watchdog::watch(const std::stop_token& stop) {
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex_);
  while (spent_ <= timeout_ + kGrace) {
    const Moment before = now();
    if (sleeper.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) return;
    spent_ += std::min(now() - before, kLongestTick);
  }
  lock.unlock();
  exit_rank(rank_, timeout_text());
}

}  // namespace trainer
