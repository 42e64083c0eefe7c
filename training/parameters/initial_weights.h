#pragma once

#include "device/executor.h"
#include "parameters/layout.h"

namespace trainer {

// Where a run's weights come from.
class InitialWeights : Immovable {
 public:
  virtual ~InitialWeights() = default;
  // Fills a flat tensor of any float dtype with a range of the unit. Runs inside a pass of the
  // arena.
  virtual void write(Executor& executor, const Unit& unit, const Range& range,
                     const Tensor& flat) const = 0;
};

// As transformers starts a model: Initializer::kNormal has a standard deviation of 0.02.
class RandomWeights final : public InitialWeights {
 public:
  explicit RandomWeights(uint64_t seed) : seed_(seed) {}
  void write(Executor& executor, const Unit& unit, const Range& range,
             const Tensor& flat) const override;

 private:
  uint64_t seed_;
};

}  // namespace trainer
