#include "checkpoint/together.h"

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "distributed/stop_signal.h"

namespace trainer {

void on_every_rank(Team& team, const std::function<void()>& work) {
  std::string fault;
  try {
    work();
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  const std::vector<std::string> faults = team.exchange(fault);
  if (!fault.empty()) throw SharedError(fault);
  for (size_t rank = 0; rank < faults.size(); ++rank) {
    if (!faults[rank].empty()) throw SharedError("{} (on rank {})", faults[rank], rank);
  }
}

void on_first_rank(Team& team, const std::function<void()>& work) {
  on_every_rank(team, [&] {
    if (team.placement().rank == 0) work();
  });
}

bool on_any_rank(Team& team, bool condition) {
  const std::vector<std::string> all = team.exchange(condition ? "yes" : "");
  return std::find(all.begin(), all.end(), "yes") != all.end();
}

void retry_together(Team& team, Seconds timeout, const std::function<void()>& work) {
  const Moment deadline = now() + timeout;
  for (Seconds pause(0.05);; pause = std::min(2 * pause, Seconds(2))) {
    try {
      return work();
    } catch (const SharedError&) {
      if (on_any_rank(team, now() >= deadline || stop_requested())) throw;
    }
    std::this_thread::sleep_for(std::min(pause, deadline - now()));
  }
}

void write_folder(Team& team, const Path& partial, const std::function<void()>& write,
                  const std::function<void()>& discard, const std::function<void()>& publish) {
  on_first_rank(team, [&] {
    discard();
    make_writable_folder(partial);
  });
  try {
    write();
  } catch (const SharedError&) {
    try {
      on_first_rank(team, discard);
    } catch (const SharedError&) {
      // The first fault is the one to report.
    }
    throw;
  }
  on_first_rank(team, publish);
}

}  // namespace trainer
