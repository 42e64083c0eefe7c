#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "common/immovable.h"
#include "distributed/rendezvous.h"

namespace trainer {

// The connections between rank 0 and the others, once all have met. A thread serves them, so that a
// lost rank ends this process at once, even while it waits inside NCCL or MPI. Rank 0 hears from
// everyone, so it finds the cause of a fault and tells the rest.
class Control : Immovable {
 public:
  Control(const Placement& placement, std::vector<Peer> peers, Watchdog& watchdog);
  ~Control();

  // As Team's.
  std::vector<std::string> exchange(const std::string& value);
  void report_fault(const std::string& cause);
  void finish();

 private:
  struct Link {
    Peer peer;
    std::deque<std::string> values{};
    std::string activity{};
    Moment last_heard = now();
  };

  std::string next_value(Link& link, std::unique_lock<std::mutex>& lock);
  void wake() const;

  // The thread's, called with the mutex held.
  void serve();
  void read_from(Link& link);
  void keep_time();
  void share_progress();
  void hear_of_progress(const std::string& activity);
  [[nodiscard]] std::vector<int> silent_ranks() const;
  [[nodiscard]] std::string suspects(const std::string& overdue_activity) const;
  [[noreturn]] void abort_job(const std::string& reason);

  int rank_;
  int ranks_;
  Watchdog& watchdog_;
  Seconds heartbeat_interval_;
  Descriptor wakeup_;
  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Link> links_;
  Moment last_heartbeat_{};
  std::optional<Moment> reported_overdue_;
  std::set<std::string> progress_;  // activities that rank 0 has yet to pass on
  bool waiting_ = false;            // for a value
  bool finished_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace trainer
