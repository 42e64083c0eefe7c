#pragma once

#include "run/job.h"

namespace trainer {

// Takes the job's steps and saves its checkpoints. Unless it is stopped early, exports the model.
void train(Job& job, Team& team);

}  // namespace trainer
