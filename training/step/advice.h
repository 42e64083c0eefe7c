#pragma once

#include <string>

#include "step/fit.h"

namespace trainer {

// For a step that does not fit its budget: the sets of flags with which it would, as a sentence.
std::string advice_to_fit(const StepSettings& settings, const MemoryLimits& limits,
                          const InitialWeights& weights);

}  // namespace trainer
