#pragma once

#include "distributed/assignment.h"

namespace trainer {

// NCCL takes its settings from the environment, so this must come before it is first called.
void set_nccl_variables(const TeamOptions& options, const Assignment& assignment);

}  // namespace trainer
