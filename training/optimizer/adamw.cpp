#include "optimizer/adamw.h"

#include "common/hash.h"
#include "device/basic.h"

namespace trainer {

AdamW::AdamW(Executor& executor, const AdamWSettings& settings,
             const std::vector<OwnedWeights>& owned, DType state_dtype, uint64_t seed)
    : executor_(executor),
      settings_(settings),
      seed_(seed_for(Randomness::kOptimizerRounding, seed)),
      updates_made_(executor.arena().resident("tables and scalars", kI64, {})) {
  for (const OwnedWeights& unit : owned) {
    State& state = states_.emplace_back(State{unit});
    if (!unit.unit->trained) continue;
    const auto allocate = [&](const char* purpose) {
      return executor.arena().resident(purpose, state_dtype, unit.weights.sizes());
    };
    if (state_dtype == kF32 && unit.weights.dtype != kF32)
      state.master = allocate("master weights");
    state.exp_avg = allocate("optimizer moments");
    state.exp_avg_sq = allocate("optimizer moments");
  }
}

void AdamW::start(const InitialWeights& weights) {
  fill(executor_, updates_made_, 0);
  for (const State& state : states_) {
    const OwnedWeights& owned = state.owned;
    const auto unpadded = [&](const Tensor& flat) { return flat.slice(0, 0, owned.range.size()); };
    weights.write(executor_, *owned.unit, owned.range,
                  unpadded(state.master.given() ? state.master : owned.weights));
    if (state.master.given()) copy(executor_, unpadded(state.master), unpadded(owned.weights));
    if (!owned.unit->trained) continue;
    fill(executor_, state.exp_avg, 0);
    fill(executor_, state.exp_avg_sq, 0);
  }
}

std::vector<StateShard> AdamW::state() const {
  std::vector<StateShard> shards;
  for (const State& state : states_) {
    const auto unpadded = [&](const Tensor& flat) {
      return flat.given() ? flat.slice(0, 0, state.owned.range.size()) : flat;
    };
    shards.push_back({.unit = shards.size(),
                      .first = state.owned.range.begin,
                      .weights = unpadded(state.owned.weights),
                      .master = unpadded(state.master),
                      .exp_avg = unpadded(state.exp_avg),
                      .exp_avg_sq = unpadded(state.exp_avg_sq)});
  }
  return shards;
}

void AdamW::sum_squares(const std::vector<Tensor>& terms, const Tensor& sum) {
  auto args = default_args<stepfuse_sum_squares_args>();
  args.out = sum;
  for (const Tensor& term : terms) {
    if (!term.given()) continue;
    args.x = term;
    executor_.run(args);
    args.accumulate = 1;
  }
  if (args.accumulate == 0) fill(executor_, sum, 0);
}

void AdamW::update(const std::vector<Tensor>& gradients, const Tensor& sums, double learning_rate,
                   const Tensor& grad_norm, const Tensor& skipped) {
  const Buffer factor = executor_.arena().allocate(kF32, {});
  clip(sums, grad_norm, skipped, factor);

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
    if (!owned.unit->trained) continue;
    const int64_t decayed = owned.range.overlap({0, owned.unit->decayed_size}).size();
    args.weight_decay = settings_.weight_decay;
    update_range(args, states_[unit], gradients[unit], 0, decayed);
    args.weight_decay = 0;
    update_range(args, states_[unit], gradients[unit], decayed, owned.range.size());
  }
}

void AdamW::clip(const Tensor& sums, const Tensor& grad_norm, const Tensor& skipped,
                 const Tensor& factor) {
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
  args.first_index = state.owned.first_index() + begin;
  executor_.run(args);
}

}  // namespace trainer
