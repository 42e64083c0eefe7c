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
  int64_t earlier_blocks = 0;
  for (const OwnedWeights& unit : owned) {
    State& state = states_.emplace_back(State{unit, unit.first_index()});
    if (!unit.unit->trained) continue;
    const auto allocate = [&](const char* purpose) {
      return executor.arena().resident(purpose, state_dtype, unit.weights.sizes());
    };
    if (state_dtype == kF32 && unit.weights.dtype != kF32)
      state.master = allocate("master weights");
    state.exp_avg = allocate("optimizer moments");
    state.exp_avg_sq = allocate("optimizer moments");
    if (state_dtype != kI8) continue;

    const Shape blocks{moment_blocks(unit.weights.shape[0])};
    state.exp_avg_scale = executor.arena().resident("optimizer moments", kF32, blocks);
    state.exp_avg_sq_scale = executor.arena().resident("optimizer moments", kF32, blocks);
    state.first_index = earlier_blocks * kMomentBlock + unit.range.begin;
    earlier_blocks += moment_blocks(unit.unit->size);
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
    for (const Tensor& moments :
         {state.exp_avg, state.exp_avg_sq, state.exp_avg_scale, state.exp_avg_sq_scale}) {
      if (moments.given()) fill(executor_, moments, 0);
    }
  }
}

std::vector<StateShard> AdamW::state() const {
  std::vector<StateShard> shards;
  for (const State& state : states_) {
    const auto head = [](const Tensor& flat, int64_t count) {
      return flat.given() ? flat.slice(0, 0, count) : flat;
    };
    const int64_t size = state.owned.range.size();
    shards.push_back({.unit = shards.size(),
                      .first = state.owned.range.begin,
                      .weights = head(state.owned.weights, size),
                      .master = head(state.master, size),
                      .exp_avg = head(state.exp_avg, size),
                      .exp_avg_sq = head(state.exp_avg_sq, size),
                      .exp_avg_scale = head(state.exp_avg_scale, moment_blocks(size)),
                      .exp_avg_sq_scale = head(state.exp_avg_sq_scale, moment_blocks(size))});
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
    const State& state = states_[unit];
    const OwnedWeights& owned = state.owned;
    if (!owned.unit->trained) continue;
    const int64_t decayed = owned.range.overlap({0, owned.unit->decayed_size}).size();
    // One call has one weight decay, and must take whole blocks of int8 moments. So a block that
    // decays only in part is decayed first, and then updated with those that do not decay.
    const bool splits_blocks = state.exp_avg_scale.given() && decayed < owned.range.size();
    const int64_t split = splits_blocks ? decayed - decayed % kMomentBlock : decayed;
    args.weight_decay = settings_.weight_decay;
    update_range(args, state, gradients[unit], 0, split);
    decay_range(args, state, split, decayed);
    args.weight_decay = 0;
    update_range(args, state, gradients[unit], split, owned.range.size());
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

// An update with no gradient and no moments is weight decay alone, rounded and skipped as usual.
void AdamW::decay_range(stepfuse_adamw_args args, const State& state, int64_t begin, int64_t end) {
  if (begin == end) return;
  const Buffer zeros = executor_.arena().allocate(kF32, {3, end - begin});
  fill(executor_, zeros, 0);
  args.param = state.owned.weights.slice(0, begin, end - begin);
  args.grad = zeros.select(0, 0);
  args.exp_avg = zeros.select(0, 1);
  args.exp_avg_sq = zeros.select(0, 2);
  args.seed = scramble(args.seed);  // these weights are about to be rounded again
  args.first_index = state.first_index + begin;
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
  if (state.exp_avg_scale.given()) {
    const int64_t blocks = moment_blocks(end - begin);
    args.exp_avg_scale = state.exp_avg_scale.slice(0, begin / kMomentBlock, blocks);
    args.exp_avg_sq_scale = state.exp_avg_sq_scale.slice(0, begin / kMomentBlock, blocks);
  }
  args.first_index = state.first_index + begin;
  executor_.run(args);
}

}  // namespace trainer
