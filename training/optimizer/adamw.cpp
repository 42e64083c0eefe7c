#include "optimizer/adamw.h"

#include "common/hash.h"
#include "ops/basic.h"

namespace trainer {

AdamW::AdamW(Executor& executor, const AdamWSettings& settings,
             const std::vector<OwnedWeights>& owned, DType state_dtype, uint64_t seed)
    : executor_(executor),
      settings_(settings),
      seed_(seed_for(Randomness::kOptimizerRounding, seed)),
      updates_made_(executor.arena().resident("tables and scalars", kI64, {})) {
  for (const OwnedWeights& unit : owned) {
    const auto allocate = [&](const char* purpose) {
      return executor.arena().resident(purpose, state_dtype, unit.weights.sizes());
    };
    const bool needs_master = state_dtype == kF32 && unit.weights.dtype != kF32;
    states_.push_back({.owned = unit,
                       .master = needs_master ? allocate("master weights") : Tensor(),
                       .exp_avg = allocate("optimizer moments"),
                       .exp_avg_sq = allocate("optimizer moments")});
  }
}

const Tensor& AdamW::exact_weights(size_t unit) const {
  const State& state = states_[unit];
  return state.master.given() ? state.master : state.owned.weights;
}

void AdamW::start() {
  fill(executor_, updates_made_, 0);
  for (const State& state : states_) {
    if (state.master.given()) copy(executor_, state.master, state.owned.weights);
    fill(executor_, state.exp_avg, 0);
    fill(executor_, state.exp_avg_sq, 0);
  }
}

void AdamW::update(const std::vector<Tensor>& gradients, double learning_rate,
                   const Tensor& grad_norm, const Tensor& skipped) {
  const Buffer factor = executor_.arena().allocate(kF32, {});
  clip(gradients, grad_norm, skipped, factor);

  auto args = default_args<stepfuse_adamw_args>();
  args.lr.value = learning_rate;
  args.step.tensor = updates_made_;
  args.grad_factor.tensor = factor;
  args.skip.tensor = skipped;
  args.beta1 = settings_.beta1;
  args.beta2 = settings_.beta2;
  args.eps = settings_.eps;
  args.seed = seed_;
  for (size_t unit = 0; unit < states_.size(); ++unit) {
    const OwnedWeights& owned = states_[unit].owned;
    args.weight_decay = settings_.weight_decay;
    update_range(args, states_[unit], gradients[unit], 0, owned.decayed_size);
    args.weight_decay = 0;
    update_range(args, states_[unit], gradients[unit], owned.decayed_size, owned.weights.shape[0]);
  }
}

void AdamW::clip(const std::vector<Tensor>& gradients, const Tensor& grad_norm,
                 const Tensor& skipped, const Tensor& factor) {
  const auto units = static_cast<int64_t>(gradients.size());
  const Buffer sums = executor_.arena().allocate(kF32, {units});
  for (int64_t unit = 0; unit < units; ++unit) {
    auto args = default_args<stepfuse_sum_squares_args>();
    args.x = gradients[unit];
    args.out = sums.select(0, unit);
    executor_.run(args);
  }

  auto args = default_args<stepfuse_clip_factor_args>();
  args.sum_squares = sums;
  args.max_norm = settings_.max_grad_norm;
  args.norm = grad_norm;
  args.factor = factor;
  args.skip = skipped;
  args.step = updates_made_;
  executor_.run(args);
}

void AdamW::update_range(stepfuse_adamw_args args, const State& state, const Tensor& gradient,
                         int64_t begin, int64_t end) {
  if (begin == end) return;
  const auto range_of = [&](const Tensor& flat) { return flat.slice(0, begin, end - begin); };
  args.param = range_of(state.owned.weights);
  if (state.master.given()) args.master = range_of(state.master);
  args.grad = range_of(gradient);
  args.exp_avg = range_of(state.exp_avg);
  args.exp_avg_sq = range_of(state.exp_avg_sq);
  args.first_index = state.owned.first_index + begin;
  executor_.run(args);
}

}  // namespace trainer
