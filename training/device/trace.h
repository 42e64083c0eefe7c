#pragma once

#include <string>

#include "common/immovable.h"

namespace trainer {

// Names its lifetime in Nsight's timeline, as an NVTX range. With no tool attached, or in a build
// without CUDA, it does nothing.
class TraceRange : Immovable {
 public:
  explicit TraceRange(const std::string& name);
  ~TraceRange();
};

}  // namespace trainer
