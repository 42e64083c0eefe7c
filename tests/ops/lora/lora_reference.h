// The arithmetic of lora.h in float64. As in int8_reference.h, a rounding takes both ends of the
// range that a Ref stands for, so the bounds hold for any order of adding.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

// What an output should hold. It is rounded to the output's dtype already.
struct Expected {
  Tensor output;
  Refs elements;
};

// For each output of a call that has just run.
std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_lora_linear_forward_args& args);
std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_lora_linear_backward_args& args);
std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_int8_lora_linear_forward_args& args);
std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_int8_lora_linear_backward_args& args);

struct OutputRange {
  int64_t begin;
  int64_t end;
};

// How a weight is divided into layers, as the options of the same names say.
struct Stacking {
  int64_t second_start = 0;
  int64_t third_start = 0;
  int64_t unadapted = 0;

  std::vector<OutputRange> AdaptedLayers(int64_t outputs) const;
};

}  // namespace stepfuse::test
