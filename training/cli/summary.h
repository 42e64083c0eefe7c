// What is printed before training starts.
#pragma once

#include "run/job.h"

namespace trainer {

void print_inputs(const Job& job);
void print_memory(const Job& job);

}  // namespace trainer
