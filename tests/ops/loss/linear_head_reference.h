// The float64 products of a linear loss's head, in both directions.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

struct HeadGradients {
  Refs dx;
  Refs dweight;
  Refs dlogit_sums;  // over the tokens
};

// A head's tensors as they were before the last call. An F32 weight is rounded to T first.
class HeadReference {
 public:
  HeadReference(const OpTester& test, const Tensor& x, const Tensor& weight);

  // [tokens, vocab]
  Refs Logits(bool rounded) const;
  // With `rounded`, the logits' gradients and as many chunk sums as are allowed are rounded.
  HeadGradients Gradients(const OpTester& test, const Refs& dlogits, const Tensor& dweight,
                          bool accumulate, bool rounded) const;

 private:
  Dtype dtype_;
  int64_t tokens_;
  int64_t vocab_;
  int64_t hidden_;
  Values x_;
  Values weight_;
  Refs products_;
};

}  // namespace stepfuse::test
