#include "parameters/initial_weights.h"

#include "common/hash.h"
#include "device/basic.h"

namespace trainer {

void RandomWeights::write(Executor& executor, const Unit& unit, const Range& range,
                          const Tensor& flat) const {
  constexpr double kStandardDeviation = 0.02;
  for (const Parameter& parameter : unit.parameters) {
    const Range wanted = range.overlap(parameter.range());
    auto args = default_args<stepfuse_fill_args>();
    args.out = flat.slice(0, wanted.begin - range.begin, wanted.size());
    if (parameter.initializer == Initializer::kOnes) args.shift = 1;
    if (parameter.initializer == Initializer::kNormal) {
      args.distribution = STEPFUSE_DISTRIBUTION_NORMAL;
      args.scale = kStandardDeviation;
      args.seed = seed_for(Randomness::kWeights, seed_);
      args.first_index = unit.first_index + wanted.begin;
    }
    executor.run(args);
  }
}

}  // namespace trainer
