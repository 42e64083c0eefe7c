#include "parameters/gradient_adder.h"

#include "common/hash.h"

namespace trainer {

GradientAdder::GradientAdder(Executor& executor, uint64_t seed)
    : executor_(executor), seed_(seed_for(Randomness::kGradientRounding, seed)) {}

void GradientAdder::begin_micro_batch(int64_t step, int64_t micro_batch) {
  first_ = micro_batch == 0;
  rounding_seed_ = keyed_hash(keyed_hash(seed_, step), micro_batch);
}

void GradientAdder::add(const Tensor& term, const Tensor& sum, int64_t first_index) const {
  auto args = default_args<stepfuse_scale_add_args>();
  args.x = term;
  if (!first_) args.y = sum;
  args.out = sum;
  args.stochastic_rounding = sum.dtype == kBF16;
  args.seed = rounding_seed_;
  args.first_index = first_index;
  executor_.run(args);
}

}  // namespace trainer
