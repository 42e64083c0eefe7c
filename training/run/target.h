// The device that a rank runs on, and its share of that device's memory.
#pragma once

#include <memory>
#include <string>

#include "run/options.h"

namespace trainer {

struct Target {
  std::unique_ptr<Device> device;  // null in a dry run for a GPU that is not there
  std::string description;
};

// Opens no device.
bool wants_gpu(const Options& options);

Target open_target(const Options& options, const Placement& place);

// The smallest budget of any rank, so that all make the same plan. Every rank must call it.
MemoryLimits agree_on_limits(const Options& options, const Target& target, Team& team);

}  // namespace trainer
