#pragma once

#include <map>

#include "model/spec.h"
#include "parameters/initial_weights.h"

namespace trainer {

// The start of a run with LoRA: a model's own weights, quantised if the spec says so, and adapters
// as PEFT starts them.
class LoraWeights final : public InitialWeights {
 public:
  // `base` writes the units of the model without adapters.
  LoraWeights(const InitialWeights& base, const ModelConfig& config, const ModelSpec& spec,
              uint64_t seed);

  void write(Executor& executor, const Unit& unit, const Range& range,
             const Tensor& flat) const override;

 private:
  // These take a range of the stack or parameter.
  void write_base(Executor& executor, const ParameterStack& stack, const Range& range,
                  const Tensor& flat) const;
  void write_quantized(Executor& executor, const LinearSpec& linear, const Range& range,
                       const Tensor& flat) const;
  void write_adapter(Executor& executor, const Parameter& parameter, const Range& range,
                     const Tensor& flat) const;

  const InitialWeights& base_;
  ModelLayout base_layout_;
  std::map<std::string, LinearSpec> quantized_;  // by the name of the parameter that holds it
  uint64_t seed_;
};

}  // namespace trainer
