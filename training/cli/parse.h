#pragma once

#include "run/options.h"

namespace trainer {

// Sets `options`, to which `flags` are bound, from the command line and its --config file. Returns
// false if it has answered --help or --version.
bool parse_options(int argc, const char* const* argv, const Flags& flags, Options& options);

}  // namespace trainer
