#include "step/fit.h"

#include <algorithm>
#include <vector>

#include "planner/recording_arena.h"
#include "step/advice.h"

namespace trainer {
namespace {

// The smaller chunks of tokens that this gives the loss still keep its GEMMs busy.
constexpr double kReducedLossWorkspaceShare = 0.25;
// The adapters' inputs, SwiGLU's result among them, cost more to make again than norms alone do.
constexpr double kLoraMemoryShareForNorms = 0.3;

// Runs the real step against a recording arena.
MemoryPlan record_plan(const StepSettings& settings, const MemoryChoices& choices,
                       const Attention& attention, const InitialWeights& weights) {
  RecordingArena arena;
  Executor executor(settings.backend, arena);
  TrainingStep step(executor, settings, choices, attention);
  step.initialize(weights);
  step.run(/*step=*/1, Batch(), /*learning_rate=*/0, /*requests=*/nullptr,
           [](const Tensor& /*summed*/) {});
  step.evaluate(Batch(), /*micro_batch=*/0, /*requests=*/nullptr);
  step.sum_squared_weights(/*requests=*/nullptr);
  return arena.plan();
}

// From the fastest to the smallest. Early blocks are recomputed first, since their activations are
// held the longest. The loss gives way last: with little room it repeats the largest GEMM of all.
std::vector<ActivationPolicy> activation_ladder(int64_t layers, std::optional<Recompute> forced) {
  ActivationPolicy policy{.recompute = std::vector(layers, forced.value_or(Recompute::kNorms))};
  std::vector<ActivationPolicy> ladder{policy};
  const auto recompute = [&](Recompute level) {
    if (forced) return;
    for (Recompute& block : policy.recompute) {
      block = level;
      ladder.push_back(policy);
    }
  };
  const auto limit_loss = [&](double share) {
    policy.loss_workspace_share = share;
    ladder.push_back(policy);
  };
  recompute(Recompute::kMlp);
  recompute(Recompute::kAll);
  limit_loss(kReducedLossWorkspaceShare);
  recompute(Recompute::kAttention);
  limit_loss(0);
  return ladder;
}

// The same step, recomputing nothing in as many of its last blocks as the precision's share of
// memory and the budget allow.
FittedStep keeping_norms(const StepSettings& settings, const MemoryLimits& limits,
                         const Attention& attention, const InitialWeights& weights,
                         FittedStep step) {
  if (limits.recompute || step.choices.activations.recompute.front() != Recompute::kNorms)
    return step;
  const size_t bytes = step.plan.total_bytes();
  const double share =
      settings.lora ? kLoraMemoryShareForNorms : settings.precision->memory_share_for_norms;
  const size_t most_bytes = std::min(
      limits.budget_bytes, bytes + static_cast<size_t>(share * static_cast<double>(bytes)));
  const MemoryChoices dropping = step.choices;
  for (int64_t fitting = 0, too_many = settings.model.layers + 1; fitting + 1 < too_many;) {
    const int64_t blocks = (fitting + too_many) / 2;
    MemoryChoices choices = dropping;
    std::fill_n(choices.activations.recompute.rbegin(), blocks, Recompute::kNothing);
    const MemoryPlan plan = record_plan(settings, choices, attention, weights);
    const bool fits = plan.total_bytes() <= most_bytes;
    (fits ? fitting : too_many) = blocks;
    if (fits) step = {choices, plan};
  }
  return step;
}

}  // namespace

FittedStep closest_fit(const StepSettings& settings, const MemoryLimits& limits,
                       const Attention& attention, const InitialWeights& weights) {
  const auto candidates = [&](std::optional<DType> forced) {
    if (settings.lora) return std::vector{kF32};
    return forced ? std::vector{*forced} : std::vector{kF32, kBF16};
  };
  const bool may_sum_in_bf16 = settings.batch.micro_batches > 1 && settings.dtype == kBF16;
  const auto fits = [&](const FittedStep& step) {
    return step.plan.total_bytes() <= limits.budget_bytes;
  };
  const auto ladder = activation_ladder(settings.model.layers, limits.recompute);

  FittedStep smallest;
  for (const DType state : candidates(limits.state_dtype)) {
    for (const DType accumulator : candidates(may_sum_in_bf16 ? limits.accumulator_dtype : kF32)) {
      const auto plan_with = [&](const ActivationPolicy& activations) {
        const MemoryChoices choices{state, accumulator, activations,
                                    settings.ranks > 1 && limits.keep_gathered.value_or(false)};
        return FittedStep{choices, record_plan(settings, choices, attention, weights)};
      };
      // Packing is not quite monotonic, so the search below could pass over the first rung.
      if (FittedStep fastest = plan_with(ladder.front()); fits(fastest)) return fastest;
      smallest = plan_with(ladder.back());
      if (!fits(smallest)) continue;
      return plan_with(*std::partition_point(
          ladder.begin() + 1, ladder.end() - 1,
          [&](const ActivationPolicy& rung) { return !fits(plan_with(rung)); }));
    }
  }
  return smallest;
}

FittedStep fit_step(const StepSettings& settings, const MemoryLimits& limits,
                    const Attention& attention, const InitialWeights& weights) {
  // Every rank chooses as the first does, whose shards are the fullest.
  StepSettings first_rank = settings;
  first_rank.rank = 0;
  FittedStep step = closest_fit(first_rank, limits, attention, weights);
  if (step.plan.total_bytes() > limits.budget_bytes) {
    fail("the run does not fit: it needs {} of memory, and has {}. {}",
         byte_size_text(step.plan.total_bytes()), byte_size_text(limits.budget_bytes),
         advice_to_fit(first_rank, limits, weights));
  }
  MemoryChoices keeping = step.choices;
  const bool may_keep_gathered = settings.ranks > 1 && !limits.keep_gathered;
  keeping.keep_gathered |= may_keep_gathered;
  keeping.activations.keeps_transposed_weights =
      settings.ranks == 1 && settings.lora && settings.precision->quantizes_frozen_weights;
  if (may_keep_gathered || keeping.activations.keeps_transposed_weights) {
    const MemoryPlan plan = record_plan(first_rank, keeping, attention, weights);
    if (plan.total_bytes() <= limits.budget_bytes) step = {keeping, plan};
  }
  step = keeping_norms(first_rank, limits, attention, weights, step);
  if (settings.rank != 0) step.plan = record_plan(settings, step.choices, attention, weights);
  return step;
}

}  // namespace trainer
