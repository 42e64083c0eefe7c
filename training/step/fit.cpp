#include "step/fit.h"

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "planner/recording_arena.h"

namespace trainer {
namespace {

// The smaller chunks of tokens that this gives the loss still keep its GEMMs busy.
constexpr double kReducedLossWorkspaceShare = 0.25;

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
  if (!forced) {
    for (const Recompute level : {Recompute::kMlp, Recompute::kAll}) {
      for (Recompute& block : policy.recompute) {
        block = level;
        ladder.push_back(policy);
      }
    }
  }
  for (const double share : {kReducedLossWorkspaceShare, 0.0}) {
    policy.loss_workspace_share = share;
    ladder.push_back(policy);
  }
  return ladder;
}

// The best choices that fit, or failing that the smallest.
FittedStep closest_fit(const StepSettings& settings, const MemoryLimits& limits,
                       const Attention& attention, const InitialWeights& weights) {
  const auto candidates = [](std::optional<DType> forced) {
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

// The same step, recomputing nothing in as many of its last blocks as the precision's share of
// memory and the budget allow.
FittedStep keeping_norms(const StepSettings& settings, const MemoryLimits& limits,
                         const Attention& attention, const InitialWeights& weights,
                         FittedStep step) {
  if (limits.recompute || step.choices.activations.recompute.front() != Recompute::kNorms)
    return step;
  const size_t bytes = step.plan.total_bytes();
  const double share = settings.precision->memory_share_for_norms;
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

// Gives up one thing after another, the least painful first, until the run fits.
class Adviser {
 public:
  Adviser(const StepSettings& settings, const MemoryLimits& limits, const InitialWeights& weights)
      : settings_(settings), limits_(limits), weights_(weights), needed_bytes_(measure()) {}

  std::string advise() {
    if (limits_.recompute) attempt("--recompute", "auto", [&] { limits_.recompute.reset(); });
    attempt("--keep-gathered", "off", [&] { limits_.keep_gathered = false; });
    attempt("--optimizer-state", "bf16", [&] { limits_.state_dtype = kBF16; });
    attempt("--dtype", "bf16", [&] { settings_.dtype = kBF16; });
    attempt("--grad-accum-dtype", "bf16", [&] { limits_.accumulator_dtype = kBF16; });
    halve("--batch-size", &BatchShape::batch_size);
    attempt("--grad-accum", "1", [&] { settings_.batch.micro_batches = 1; });
    halve("--seq-len", &BatchShape::seq_len);

    if (!fits()) {
      return formatted("No flag helps enough: this model takes {} even for the smallest step.",
                       byte_size_text(needed_bytes_));
    }
    std::string flags;
    for (const auto& [flag, value] : changes_) flags += formatted(" {} {}", flag, value);
    // Without changes, only the real attention's workspace, above its bound, stands in the way.
    return changes_.empty() ? "Lower --batch-size or --seq-len."
                            : formatted("It would fit with{}", flags);
  }

 private:
  [[nodiscard]] bool fits() const { return needed_bytes_ <= limits_.budget_bytes; }

  [[nodiscard]] size_t measure() const {
    AttentionRequest request = settings_.attention_request();
    if (auto& bounds = request.shape.documents)
      bounds->longest = std::min(bounds->longest, request.shape.seq);
    const auto attention = make_dry_attention(request);
    return closest_fit(settings_, limits_, *attention, weights_).plan.total_bytes();
  }

  // Keeps a change only if it is needed and saves memory.
  void attempt(const std::string& flag, const std::string& value,
               const std::function<void()>& change) {
    if (fits()) return;
    const auto before = std::pair(settings_, limits_);
    change();
    if (const size_t bytes = measure(); bytes < needed_bytes_) {
      needed_bytes_ = bytes;
      changes_[flag] = value;
    } else {
      std::tie(settings_, limits_) = before;
    }
  }

  void halve(const std::string& flag, int64_t BatchShape::*field) {
    for (int64_t size = settings_.batch.*field / 2; size >= 1; size /= 2) {
      BatchShape smaller = settings_.batch;
      smaller.*field = size;
      if (smaller.micro_batch_tokens() % settings_.precision->size_multiple != 0) continue;
      attempt(flag, std::to_string(size), [&] { settings_.batch.*field = size; });
    }
  }

  StepSettings settings_;
  MemoryLimits limits_;
  const InitialWeights& weights_;
  size_t needed_bytes_;
  std::map<std::string, std::string> changes_;
};

}  // namespace

FittedStep fit_step(const StepSettings& settings, const MemoryLimits& limits,
                    const Attention& attention, const InitialWeights& weights) {
  // Every rank chooses as the first does, whose shards are the fullest.
  StepSettings first_rank = settings;
  first_rank.rank = 0;
  FittedStep step = closest_fit(first_rank, limits, attention, weights);
  if (step.plan.total_bytes() > limits.budget_bytes) {
    fail("the run does not fit: it needs {} of memory, and has {}. {}",
         byte_size_text(step.plan.total_bytes()), byte_size_text(limits.budget_bytes),
         Adviser(first_rank, limits, weights).advise());
  }
  if (settings.ranks > 1 && !limits.keep_gathered) {
    MemoryChoices keeping = step.choices;
    keeping.keep_gathered = true;
    const MemoryPlan plan = record_plan(first_rank, keeping, attention, weights);
    if (plan.total_bytes() <= limits.budget_bytes) step = {keeping, plan};
  }
  step = keeping_norms(first_rank, limits, attention, weights, step);
  if (settings.rank != 0) step.plan = record_plan(settings, step.choices, attention, weights);
  return step;
}

}  // namespace trainer
