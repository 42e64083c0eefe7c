// Requests to end a run early and in good order, from a signal or after a fault.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include "common/immovable.h"

namespace trainer {

// From here on, the signals with which terminals and schedulers end a job only make
// stop_requested() true. The first is acknowledged on standard error.
void catch_stop_signals();
bool stop_requested();

// Asks a rank to stop, with no acknowledgement of its own.
void pass_stop_to(pid_t process);

// Runs work whose failure leaves the model sound. An Error becomes a request to stop, so that the
// run is saved first. Returns whether the work succeeded.
bool stop_on_fault(const std::function<void()>& work);
// The first such Error's message, or "".
const std::string& fault_behind_stop();

// While it lives, `flag` becomes 1 the moment that a stop is requested. A device that has a whole
// step queued can then still learn of it.
class StopMirror : Immovable {
 public:
  explicit StopMirror(float& flag);
  ~StopMirror();
};

}  // namespace trainer
