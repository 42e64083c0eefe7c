#pragma once

#include "cli/options.h"

namespace trainer {

// Checks every input, plans memory and, unless it is a dry run, trains and exports.
void run(const Options& options);

}  // namespace trainer
