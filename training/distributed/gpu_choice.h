// Which of a machine's GPUs a rank takes.
#pragma once

#include "distributed/team.h"

namespace trainer {

struct GpuView {
  int visible = 0;  // to CUDA, and so within CUDA_VISIBLE_DEVICES
  int allowed = 0;  // by the system, whatever that variable says; 0 if unknown
};

int allowed_gpus();

// An index among the visible ones. Throws an Error if the rank has none that NCCL could use.
int choose_gpu(const TeamOptions& options, const Placement& place, const GpuView& view);

}  // namespace trainer
