// Finds the most exact, and then the fastest, way to run a step within a memory budget.
#pragma once

#include <limits>
#include <optional>
#include <set>
#include <string>

#include "planner/plan.h"
#include "step/step.h"

namespace trainer {

// Whatever is not given is for fit_step to choose.
struct MemoryLimits {
  size_t budget_bytes = std::numeric_limits<size_t>::max();
  std::optional<DType> state_dtype{};
  std::optional<DType> accumulator_dtype{};
  std::optional<Recompute> recompute{};
  std::optional<bool> keep_gathered = false;
  std::set<std::string> fixed_flags{};  // which a resume cannot change, so they are no advice
};

struct FittedStep {
  MemoryChoices choices;
  MemoryPlan plan;
};

// Chooses the optimizer's dtype first, then the gradient sums', and then the least recompute. If
// nothing fits, gives the smallest step.
FittedStep closest_fit(const StepSettings& settings, const MemoryLimits& limits,
                       const Attention& attention, const InitialWeights& weights);

// The closest fit, where any room that is left keeps gathered or transposed weights, and then some
// norms. If nothing fits, throws an Error that says what would. Ranks that give the same limits get
// the same choices.
FittedStep fit_step(const StepSettings& settings, const MemoryLimits& limits,
                    const Attention& attention, const InitialWeights& weights);

}  // namespace trainer
