#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "common/immovable.h"

namespace trainer {

using Seconds = std::chrono::duration<double>;
using Moment = std::chrono::time_point<std::chrono::steady_clock, Seconds>;

inline Moment now() { return std::chrono::steady_clock::now(); }

// Ends the process from any thread. No destructor runs, since one could wait for a lost rank.
[[noreturn]] void exit_rank(int rank, const std::string& reason);

// A thread that ends the process when an activity outlasts the timeout, whatever it is stuck in.
class Watchdog : Immovable {
 public:
  // How long after overdue() turns true the process ends, so that others can first find the cause.
  static constexpr Seconds kGrace{2};

  Watchdog(int rank, Seconds timeout, std::string activity);

  void begin(const std::string& activity);
  // Gives the present activity the whole timeout again.
  void renew();
  // The activity, if begin() has been called since the last call to this.
  std::optional<std::string> take_progress();

  [[nodiscard]] Seconds timeout() const { return timeout_; }
  [[nodiscard]] std::string activity() const;
  [[nodiscard]] bool overdue() const;
  // "step 3: timed out after 600 s (--timeout)".
  [[nodiscard]] std::string timeout_text() const;

 private:
  void watch(const std::stop_token& stop);

  int rank_;
  Seconds timeout_;
  mutable std::mutex mutex_;
  bool progressed_ = false;
  std::string activity_;
  Seconds spent_{0};
  std::jthread thread_;
};

}  // namespace trainer
