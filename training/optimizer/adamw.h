#pragma once

#include <vector>

#include "device/executor.h"
#include "parameters/initial_weights.h"
#include "parameters/parameter_store.h"
#include "parameters/state_shard.h"

namespace trainer {

struct AdamWSettings {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  double max_grad_norm = 1;  // 0 turns clipping off
};

// AdamW with global-norm clipping. It decides everything on the device: the host never learns of a
// norm, or of a skipped update, in time to act on it.
class AdamW : Immovable {
 public:
  // F32 state gives bf16 weights a master copy. With BF16 or I8 state they are rounded
  // stochastically instead.
  AdamW(Executor& executor, const AdamWSettings& settings, const std::vector<OwnedWeights>& owned,
        DType state_dtype, uint64_t seed);

  void start(const InitialWeights& weights);

  [[nodiscard]] std::vector<StateShard> state() const;
  [[nodiscard]] const Tensor& updates_made() const { return updates_made_; }

  // Of all the terms' elements, into one F32. A term that is not given counts as zero.
  void sum_squares(const std::vector<Tensor>& terms, const Tensor& sum);
  // Takes a gradient and a sum for each unit.
  // The sums must by now cover all ranks. Writes the norm before clipping (one F32), and whether it
  // was not finite, in which case nothing changes (one I32).
  void update(const std::vector<Tensor>& gradients, const Tensor& sums, double learning_rate,
              const Tensor& grad_norm, const Tensor& skipped);

 private:
  struct State {
    OwnedWeights owned;
    int64_t first_index = 0;  // keys the rounding noise
    Tensor master{};          // optional
    Tensor exp_avg{};
    Tensor exp_avg_sq{};
    Tensor exp_avg_scale{};  // these two are given with I8 state
    Tensor exp_avg_sq_scale{};
  };

  void clip(const Tensor& sums, const Tensor& grad_norm, const Tensor& skipped,
            const Tensor& factor);
  void decay_range(stepfuse_adamw_args args, const State& state, int64_t begin, int64_t end);
  void update_range(stepfuse_adamw_args args, const State& state, const Tensor& gradient,
                    int64_t begin, int64_t end);

  Executor& executor_;
  AdamWSettings settings_;
  uint64_t seed_;
  Tensor updates_made_;
  std::vector<State> states_;
};

}  // namespace trainer
