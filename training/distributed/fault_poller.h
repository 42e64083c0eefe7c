#pragma once

#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "common/immovable.h"
#include "distributed/team.h"

namespace trainer {

// A thread that asks a library for faults which it reports no other way, and tells the team of the
// first. The rank's own thread may be waiting for a collective that will never end.
class FaultPoller : Immovable {
 public:
  using Poll = std::function<std::optional<std::string>()>;

  FaultPoller(Team& team, Poll poll);

 private:
  void watch(const std::stop_token& stop);

  Team& team_;
  Poll poll_;
  std::jthread thread_;
};

}  // namespace trainer
