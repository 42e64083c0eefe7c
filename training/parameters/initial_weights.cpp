#include "parameters/initial_weights.h"

#include "common/hash.h"
#include "device/basic.h"

namespace trainer {

void RandomWeights::write(Executor& executor, const Unit& unit, const Range& range,
                          const Tensor& flat) const {
  constexpr double kStandardDeviation = 0.02;
  const int64_t in_matrices = range.overlap({0, unit.matrix_size}).size();
  auto args = default_args<stepfuse_fill_args>();
  args.out = flat.slice(0, 0, in_matrices);
  args.distribution = STEPFUSE_DISTRIBUTION_NORMAL;
  args.scale = kStandardDeviation;
  args.seed = seed_for(Randomness::kWeights, seed_);
  args.first_index = unit.first_index + range.begin;
  executor.run(args);
  fill(executor, flat.slice(0, in_matrices, range.size() - in_matrices), 1);
}

}  // namespace trainer
