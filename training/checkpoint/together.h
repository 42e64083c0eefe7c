// Work on files that succeeds on every rank or fails on every rank.
#pragma once

#include <functional>

#include "common/error.h"
#include "common/files.h"
#include "distributed/team.h"
#include "distributed/watchdog.h"

namespace trainer {

// Every rank throws it at the same point, so the job can still shut down cleanly.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Runs `work` and waits for all ranks. If it threw on any, throws a SharedError on all.
void on_every_rank(Team& team, const std::function<void()>& work);
// The same, but the other ranks only wait.
void on_first_rank(Team& team, const std::function<void()>& work);

// Whether it is true on any rank.
bool on_any_rank(Team& team, bool condition);

// Repeats `work` until it throws no SharedError, or `timeout` has passed, since a network file
// system can hide a new file from some ranks for a while.
void retry_together(Team& team, Seconds timeout, const std::function<void()>& work);

// All ranks `write` the folder `partial`, and then rank 0 calls `publish`, or `discard` if a write
// failed. `write` must do its work through the functions above.
void write_folder(Team& team, const Path& partial, const std::function<void()>& write,
                  const std::function<void()>& discard, const std::function<void()>& publish);

}  // namespace trainer
