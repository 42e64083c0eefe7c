#include "model/initial_weights.h"

#include "common/hash.h"
#include "ops/basic.h"

namespace trainer {

void RandomWeights::write(Executor& executor, const Unit& unit, const Tensor& flat) const {
  constexpr double kStandardDeviation = 0.02;
  auto args = default_args<stepfuse_fill_args>();
  args.out = flat.slice(0, 0, unit.matrix_size);
  args.distribution = STEPFUSE_DISTRIBUTION_NORMAL;
  args.scale = kStandardDeviation;
  args.seed = seed_for(Randomness::kWeights, seed_);
  args.first_index = unit.first_index;
  executor.run(args);
  fill(executor, flat.slice(0, unit.matrix_size, unit.size - unit.matrix_size), 1);
}

}  // namespace trainer
