// Work on files that succeeds on every rank or fails on every rank.
#pragma once

#include <functional>

#include "common/error.h"
#include "common/files.h"
#include "ranks/team.h"

namespace trainer {

// Every rank throws it at the same point, so the job can still end in good order.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Runs `work` and waits for all ranks. If it threw on any, throws a SharedError on all.
void on_every_rank(Team& team, const std::function<void()>& work);
// The same, but the other ranks only wait.
void on_first_rank(Team& team, const std::function<void()>& work);

inline constexpr const char* kPartialSuffix = ".partial";

// Has the ranks fill a new folder, and only then gives it the name `destination`. A failure leaves
// whatever had that name. `write` must do its work through the two functions above.
void write_folder(Team& team, const Path& destination,
                  const std::function<void(const Path& partial)>& write);

}  // namespace trainer
