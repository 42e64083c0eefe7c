#include "ops/attention/attention_reference.h"

namespace stepfuse::test {
namespace {

Refs Softmax(const Values& x) {
  const double lse = LogSumExp(x);
  Refs y;
  for (const double value : x) y.emplace_back(std::exp(value - lse));
  return y;
}

// The threshold is the largest that any number of the largest entries would give.
Refs Sparsemax(const Values& x) {
  Values sorted = x;
  std::sort(sorted.begin(), sorted.end(), std::greater<>());
  Ref sum = -1, threshold = -kInfinity;
  for (size_t i = 0; i < sorted.size(); ++i) {
    sum += sorted[i];
    if (sum.value / (i + 1) > threshold.value) threshold = sum / (i + 1);
  }
  Refs y;
  for (const double value : x) {
    const Ref excess = value - threshold;
    const bool is_clearly_out = excess.value <= -kRelativeError * excess.size;
    y.push_back(is_clearly_out ? Ref() : Ref(std::max(excess.value, 0.0), excess.size));
  }
  return y;
}

// Calls visit(first, end) for the part of each row that the mask leaves.
template <typename Visit>
void ForEachVisibleRow(const Tensor& planes, const Visit& visit) {
  const int64_t size = Width(planes);
  for (int64_t first = 0; first < Count(planes); first += size) {
    visit(first, first + first / size % size + 1);
  }
}

// Calls visit(output index, input index, weight index) for each product in an output that the mask
// leaves.
template <typename Args, typename Visit>
void ForEachProduct(const Args& args, const Tensor& input, const Tensor& output,
                    const Visit& visit) {
  const int64_t length = Width(input), size = Width(output), outs = output.shape[1];
  const int64_t ins = args.weight.shape[1], height = args.weight.shape[2];
  const int64_t width = args.weight.shape[3];
  ForEachVisibleRow(output, [&](int64_t first, int64_t end) {
    const int64_t line = first / size, sample = line / size / outs, out = line / size % outs;
    const int64_t first_plane = sample * input.shape[1] + out / (outs / args.groups) * ins;
    for (int64_t tap = 0; tap < ins * height * width; ++tap) {
      const int64_t plane = first_plane + tap / width / height;
      const int64_t row = line % size * args.stride_height - args.padding_height +
                          tap / width % height * args.dilation_height;
      if (row < 0 || row >= length) continue;
      int64_t column = tap % width * args.dilation_width - args.padding_width;
      for (int64_t i = first; i < end; ++i, column += args.stride_width) {
        if (column < 0 || column >= length) continue;
        visit(i, (plane * length + row) * length + column, out * ins * height * width + tap);
      }
    }
  });
}

Refs Rounded(Dtype dtype, Refs values) {
  for (Ref& value : values) value = Round(dtype, value);
  return values;
}

}  // namespace

void VerifyAttentionForward(OpTester& test,
                            const stepfuse_multi_token_attention_forward_args& args) {
  const Values scores = test.Before(args.scores);
  Refs probabilities(scores.size());
  ForEachVisibleRow(args.scores, [&](int64_t first, int64_t end) {
    const Values row(scores.begin() + first, scores.begin() + end);
    const Refs result = args.sparse ? Sparsemax(row) : Softmax(row);
    std::copy(result.begin(), result.end(), probabilities.begin() + first);
  });
  test.ExpectClose(args.probabilities, probabilities);

  const int64_t outs = args.y.shape[1], plane = Width(args.y) * Width(args.y);
  const Values weight = test.Before(args.weight);
  const Values bias = test.BeforeOr(args.bias, outs, 0);
  const auto convolved = [&](const Refs& x) {
    Refs y(Count(args.y));
    ForEachVisibleRow(args.y, [&](int64_t first, int64_t end) {
      std::fill(y.begin() + first, y.begin() + end, bias[first / plane % outs]);
    });
    ForEachProduct(args, args.scores, args.y,
                   [&](int64_t out, int64_t in, int64_t tap) { y[out] += weight[tap] * x[in]; });
    return y;
  };
  // Where the rounded probabilities can be seen, each element of y has a bound.
  if (IsGiven(args.probabilities)) {
    return test.ExpectClose(args.y, convolved(AsRefs(test.After(args.probabilities))));
  }
  const Dtype dtype = args.y.dtype;
  test.ExpectClose(args.y, convolved(probabilities),
                   dtype == kF32 ? Refs{} : convolved(Rounded(dtype, probabilities)));
}

void VerifyAttentionBackward(OpTester& test,
                             const stepfuse_multi_token_attention_backward_args& args) {
  const int64_t outs = args.dy.shape[1], plane = Width(args.dy) * Width(args.dy);
  const Values dy = test.Before(args.dy);
  const Values p = test.Before(args.probabilities);
  const Values weight = test.Before(args.weight);
  Refs dp(p.size());
  Refs dweight = test.StartOfSum(args.dweight, Count(args.weight), args.accumulate);
  Refs dbias = test.StartOfSum(args.dbias, outs, args.accumulate);
  ForEachVisibleRow(args.dy, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) dbias[first / plane % outs] += dy[i];
  });
  ForEachProduct(args, args.probabilities, args.dy, [&](int64_t out, int64_t in, int64_t tap) {
    dp[in] += dy[out] * weight[tap];
    dweight[tap] += dy[out] * p[in];
  });
  test.ExpectClose(args.dweight, dweight);
  test.ExpectClose(args.dbias, dbias);

  // Both take a weighted mean from the gradient: by the probabilities, or evenly over the support.
  const auto dscores_from = [&](const Refs& gradient) {
    Refs dscores(p.size());
    ForEachVisibleRow(args.probabilities, [&](int64_t first, int64_t end) {
      const auto share = [&](int64_t i) { return args.sparse && p[i] > 0 ? 1 : p[i]; };
      Ref sum;
      double support = 0;
      for (int64_t i = first; i < end; ++i) {
        sum += share(i) * gradient[i];
        support += share(i);
      }
      const Ref mean = args.sparse ? sum / support : sum;
      for (int64_t i = first; i < end; ++i) dscores[i] = share(i) * (gradient[i] - mean);
    });
    return dscores;
  };
  const Dtype dtype = args.dy.dtype;
  test.ExpectClose(args.dscores, dscores_from(dp),
                   dtype == kF32 ? Refs{} : dscores_from(Rounded(dtype, dp)));
}

}  // namespace stepfuse::test
