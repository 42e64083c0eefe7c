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
  HeadReference(const OpTester& test, const Tensor& x, const Tensor& weight)
      : dtype_(x.dtype),
        tokens_(Count(Leading(ShapeOf(x)))),
        vocab_(weight.shape[0]),
        hidden_(Width(weight)),
        x_(test.Before(x)),
        weight_(test.Before(weight)),
        products_(tokens_ * vocab_) {
    for (double& value : weight_) value = Round(dtype_, value);
    for (int64_t i = 0; i < tokens_ * vocab_; ++i) {
      const double* const row = x_.data() + i / vocab_ * hidden_;
      const double* const column = weight_.data() + i % vocab_ * hidden_;
      Ref dot;
      for (int64_t h = 0; h < hidden_; ++h) dot += row[h] * column[h];
      products_[i] = dot;
    }
  }

  // [tokens, vocab]
  Refs Logits(bool rounded) const {
    Refs logits = products_;
    for (Ref& logit : logits) logit = rounded ? Round(dtype_, logit) : logit;
    return logits;
  }

  // With `rounded`, the logits' gradients and as many chunk sums as are allowed are rounded.
  HeadGradients Gradients(const OpTester& test, const Refs& dlogits, const Tensor& dweight,
                          bool accumulate, bool rounded) const {
    HeadGradients result{Refs(tokens_ * hidden_),
                         test.StartOfSum(dweight, vocab_ * hidden_, accumulate), Refs(vocab_)};
    const int64_t chunk_tokens = (tokens_ + kMostRoundings - 1) / kMostRoundings;
    for (int64_t token = 0; token < tokens_; ++token) {
      if (rounded && IsGiven(dweight) && token % chunk_tokens == 0) {
        for (Ref& sum : result.dweight) sum = Round(dweight.dtype, sum);
      }
      for (int64_t j = 0; j < vocab_; ++j) {
        const Ref exact = dlogits[token * vocab_ + j];
        if (exact.size == 0) continue;  // as all of a dropped token's are
        const Ref dlogit = rounded ? Round(dtype_, exact) : exact;
        result.dlogit_sums[j] += dlogit;
        for (int64_t h = 0; h < hidden_; ++h) {
          result.dx[token * hidden_ + h] += dlogit * weight_[j * hidden_ + h];
          result.dweight[j * hidden_ + h] += dlogit * x_[token * hidden_ + h];
        }
      }
    }
    return result;
  }

 private:
  // The header's limit on how often a 16-bit dweight is rounded.
  static constexpr int64_t kMostRoundings = 8;

  Dtype dtype_;
  int64_t tokens_;
  int64_t vocab_;
  int64_t hidden_;
  Values x_;
  Values weight_;
  Refs products_;
};

}  // namespace stepfuse::test
