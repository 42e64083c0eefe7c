#include "ops/loss/linear_head_reference.h"

namespace stepfuse::test {
namespace {

// The header's limit on how often a 16-bit dweight is rounded.
constexpr int64_t kMostRoundings = 8;

}  // namespace

HeadReference::HeadReference(const OpTester& test, const Tensor& x, const Tensor& weight)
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

Refs HeadReference::Logits(bool rounded) const {
  Refs logits = products_;
  for (Ref& logit : logits) logit = rounded ? Round(dtype_, logit) : logit;
  return logits;
}

HeadGradients HeadReference::Gradients(const OpTester& test, const Refs& dlogits,
                                       const Tensor& dweight, bool accumulate, bool rounded) const {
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

}  // namespace stepfuse::test
