// The inputs and sweeps that the linear losses have in common.
#pragma once

#include "support/suite.h"

namespace stepfuse::test {

struct Model {
  Tensor x;
  Tensor weight;
};

inline Model DrawModel(OpTester& test, Dtype dtype, const Shape& shape, int64_t vocab,
                       double logit_deviation) {
  const int64_t hidden = shape.back();
  return {test.Normal(dtype, shape, 0.3, 1),
          test.Normal(test.random().ParameterDtype(dtype), {vocab, hidden}, 0,
                      logit_deviation / std::sqrt(hidden))};
}

// Its logits are its input, which repeats `logits`.
inline Model WithLogits(OpTester& test, Dtype dtype, int64_t tokens, const Values& logits) {
  return {test.Input(dtype, {tokens, 8}, logits),
          test.Input(dtype, {8, 8}, {1, 0, 0, 0, 0, 0, 0, 0, 0})};
}

// Flat logits show errors of accumulation that peaked ones hide.
inline constexpr double kFlat = 0.05;

template <typename Args>
struct LinearLossSuite {
  Args (*draw)(OpTester&, Dtype, const Shape&, int64_t vocab, double logit_deviation);
  void (*check)(OpTester&, const Args&);
  double peaked;   // a deviation of logits, like kFlat
  int64_t models;  // whose logits share the workspace

  void Exercise(OpTester& test, Dtype dtype, const Shape& shape) const {
    Random& random = test.random();
    const int64_t vocab = Count(shape) > 20000 ? 7 : random.OneOf({7, 16, 40, 129});
    check(test, draw(test, dtype, shape, vocab, random.OneOf({kFlat, peaked})));
  }

  // Room for less and less of the logits takes a loss through all its plans. dweight is of type T,
  // since that is what limits the number of chunks.
  void SweepWorkspace(Device& device, const Shape& shape, int64_t vocab, Dtype dtype) const {
    const int64_t logit_bytes = models * Count(Leading(shape)) * vocab * SizeOf(dtype);
    uint64_t seed = vocab + 16 * dtype;
    for (const double share_of_logits : {1.0, 0.55, 0.3, 0.13, 0.03, 0.0}) {
      ++seed;
      OpTester test(device, {.seed = seed,
                             .workspace_share = share_of_logits == 1 ? 1.0 : 0.0,
                             .spare_workspace_bytes = std::llround(share_of_logits * logit_bytes),
                             .execution = seed % 4 == 0 ? Execution::kGraph : Execution::kDirect});
      Args args = draw(test, dtype, shape, vocab, seed % 3 == 0 ? peaked : kFlat);
      args.dweight = args.accumulate ? test.Normal(dtype, ShapeOf(args.weight), 0, 0.05)
                                     : test.Output(dtype, ShapeOf(args.weight));
      check(test, args);
    }
  }
};

}  // namespace stepfuse::test
