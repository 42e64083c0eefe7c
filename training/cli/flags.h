#pragma once

#include "run/options.h"

namespace trainer {

// The FlagValue::type of a flag that takes several words.
inline constexpr const char* kListType = "LIST";

// Every flag of stepfuse-train, bound to its field of `options`, which is set to the default.
Flags flag_table(Options& options);

}  // namespace trainer
