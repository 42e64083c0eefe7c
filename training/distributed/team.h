// A job's process group, as the hosts see it: who is who, exchanges of bytes, and deadlines.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/immovable.h"

namespace trainer {

struct Placement {
  int rank = 0;
  int ranks = 1;       // the world size
  int local_rank = 0;  // among the ranks on this machine
  int local_ranks = 1;
};

struct TeamOptions {
  std::optional<int> ranks;  // --ranks
  std::string rendezvous;    // --rendezvous; may be empty
  bool share_gpu = false;    // --share-gpu
  bool on_gpu = false;
  bool deterministic = false;    // --deterministic
  double timeout_seconds = 600;  // --timeout
};

class Team : Immovable {
 public:
  // Returns the cause of a fault, if there is one. It must not block.
  using HealthCheck = std::function<std::optional<std::string>()>;

  virtual ~Team() = default;

  [[nodiscard]] virtual const Placement& placement() const = 0;

  // Says what this rank is now doing ("step 3"), and gives it the timeout to get to its next call.
  // Past that, or when another rank is lost, the process exits with a message that names it.
  // Each call also renews the deadline of ranks that wait for this one: those in exchange(), and
  // those at another activity, which may be in a collective.
  virtual void begin(const std::string& activity) = 0;

  // Every rank's value, by rank. All must call, so it is a barrier too. Never inside a GPU's step.
  virtual std::vector<std::string> exchange(const std::string& value) = 0;
  // As exchange(), but `parts` has one equal part for each rank, which gets only that part.
  virtual std::vector<std::string> all_to_all(const std::string& parts) = 0;

  // Another thread runs the check with every heartbeat, and ends the job if it finds a fault.
  // Once this returns, the previous check is no longer running. An empty one removes it.
  virtual void set_health_check(HealthCheck check) = 0;

  // Ends the job in good order: from here on, a rank that leaves is not lost.
  virtual void finish() = 0;
};

// If this process was asked to start ranks rather than be one, runs them and returns the exit
// status.
std::optional<int> launch_ranks(const TeamOptions& options, int argc, char** argv);

// Joins the other ranks, if any launcher made this process one of several.
std::unique_ptr<Team> join_team(const TeamOptions& options);

// Joins them in the given place, whatever the environment says.
struct Assignment;
std::unique_ptr<Team> join_team(const TeamOptions& options, const Assignment& assignment);

}  // namespace trainer
