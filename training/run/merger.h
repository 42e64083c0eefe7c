// --merge: each target's weight becomes W + scaling B A, summed in fp32 and rounded once. W is read
// again from its source, since the device holds it rounded or quantised.
#pragma once

#include <map>
#include <string>

#include "checkpoint/adapter.h"
#include "planner/plan.h"
#include "step/step.h"

namespace trainer {

class Merger {
 public:
  Merger(const StepSettings& settings, const InitialWeights& original, DType dtype);

  // Adds its passes to a step's plan, with pieces that fit where the activations were.
  void plan(MemoryPlan& plan, size_t budget_bytes);

  // A rank with no `adapter` leaves all the work to another.
  [[nodiscard]] Export merged_export(const ModelExtras& files, Executor& executor,
                                     const StoredAdapter* adapter) const;

 private:
  struct Factors {
    Parameter a;
    Parameter b;
  };

  // A dry executor needs no adapter.
  void run(Executor& executor, const StoredAdapter* adapter, const Export::Sink& sink) const;
  void run(Executor& executor, const StoredAdapter* adapter, const Export::Sink& sink,
           const Unit& unit, const Parameter& parameter) const;

  stepfuse_backend backend_;
  DType dtype_;  // of the merged model
  uint64_t seed_;
  double scaling_;
  const InitialWeights& original_;
  ModelLayout layout_;                      // of the model without adapters
  std::map<std::string, Factors> factors_;  // by the name of the weight that they adapt
  int64_t piece_elements_ = int64_t{1} << 22;
};

}  // namespace trainer
