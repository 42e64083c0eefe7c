#include "ops/attention/sdpa_reference.h"

#include <numeric>

namespace stepfuse::test::sdpa {
namespace {

// One query, and the keys that it sees. Rows are the places of their first elements.
struct Query {
  int64_t row;
  int64_t statistic;
  std::vector<int64_t> key_rows;
  Values scores;
};

template <class Args>
double ScaleOf(const Args& args) {
  return args.scale != 0 ? args.scale : 1 / std::sqrt(Width(args.q));
}

Ref Dot(const Values& a, int64_t a_row, const Values& b, int64_t b_row, int64_t width) {
  Ref sum;
  for (int64_t i = 0; i < width; ++i) sum += a[a_row + i] * b[b_row + i];
  return sum;
}

template <class Args, class Visit>
void ForEachQuery(OpTester& test, const Args& args, const Visit& visit) {
  const Values q = test.Before(args.q), k = test.Before(args.k);
  const int64_t seq = args.q.shape[1], heads = args.q.shape[2], width = Width(args.q);
  const int64_t kv_seq = args.k.shape[1], kv_heads = args.k.shape[2];
  const Values offsets = IsGiven(args.offsets) ? test.Before(args.offsets) : Values{};
  for (int64_t number = 0; number < args.q.shape[0] * seq * heads; ++number) {
    const int64_t batch = number / heads / seq, token = number / heads % seq, head = number % heads;
    int64_t first = 0, end = kv_seq;
    if (!offsets.empty()) {
      const auto next = std::upper_bound(offsets.begin(), offsets.end(), token);
      first = next[-1], end = next[0];
    }
    if (args.causal) end = std::min(end, token + 1);
    if (args.window > 0) first = std::max(first, token - args.window + 1);

    Query query{number * width, (batch * heads + head) * seq + token, {}, {}};
    for (int64_t key = first; key < end; ++key) {
      const int64_t row = ((batch * kv_seq + key) * kv_heads + head / (heads / kv_heads)) * width;
      query.key_rows.push_back(row);
      query.scores.push_back(ScaleOf(args) * Dot(q, query.row, k, row, width).value);
    }
    visit(query);
  }
}

// Sums of weighted rows, beside the same with the weights rounded as a GPU rounds them.
class WeightedSums {
 public:
  WeightedSums(OpTester& test, const Tensor& result)
      : test_(test), result_(result), exact_(Count(result)) {
    if (test.device().backend() != Backend::kCpu && result.dtype != kF32) rounded_ = exact_;
  }

  void Add(int64_t to, double factor, Ref weight, const Values& rows, int64_t from) {
    if (!IsGiven(result_)) return;
    const Ref rounded = Round(result_.dtype, weight);
    for (int64_t i = 0; i < Width(result_); ++i) {
      exact_[to + i] += weight * (factor * rows[from + i]);
      if (!rounded_.empty()) rounded_[to + i] += rounded * (factor * rows[from + i]);
    }
  }
  void Expect() const { test_.ExpectClose(result_, exact_, rounded_); }

 private:
  OpTester& test_;
  Tensor result_;
  Refs exact_;
  Refs rounded_;
};

void VerifyForward(OpTester& test, const ForwardArgs& args) {
  const Values v = test.Before(args.v);
  WeightedSums y(test, args.y);
  Refs lse(Count(args.lse), -kInfinity);
  ForEachQuery(test, args, [&](const Query& query) {
    if (query.scores.empty()) return;
    const double total = LogSumExp(query.scores);
    const double largest = std::ranges::max(query.scores);
    lse[query.statistic] = AsLogarithm(total);
    for (size_t i = 0; i < query.scores.size(); ++i) {
      y.Add(query.row, std::exp(largest - total), std::exp(query.scores[i] - largest), v,
            query.key_rows[i]);
    }
  });
  y.Expect();
  test.ExpectClose(args.lse, lse);
}

void VerifyBackward(OpTester& test, const BackwardArgs& args) {
  const Values q = test.Before(args.q), k = test.Before(args.k), v = test.Before(args.v);
  const Values y = test.Before(args.y), dy = test.Before(args.dy);
  WeightedSums dq(test, args.dq), dk(test, args.dk), dv(test, args.dv);
  ForEachQuery(test, args, [&](const Query& query) {
    if (query.scores.empty()) return;
    const double total = LogSumExp(query.scores);
    const Ref delta = Dot(dy, query.row, y, query.row, Width(args.q));
    for (size_t i = 0; i < query.scores.size(); ++i) {
      const int64_t key_row = query.key_rows[i];
      const double weight = std::exp(query.scores[i] - total);
      const Ref dscore = weight * (Dot(dy, query.row, v, key_row, Width(args.q)) - delta);
      dq.Add(query.row, ScaleOf(args), dscore, k, key_row);
      dk.Add(key_row, ScaleOf(args), dscore, q, query.row);
      dv.Add(key_row, 1, weight, dy, query.row);
    }
  });
  for (const WeightedSums* gradient : {&dq, &dk, &dv}) gradient->Expect();
}

Tensor Heads(OpTester& test, const Case& given, int64_t length, int64_t heads) {
  if (!given.is_head_major) {
    // Any other layout may put heads outermost, which cuDNN refuses for documents.
    const Layout layout = given.documents.empty() ? Layout::kHeads : Layout::kRows;
    return test.Output(given.dtype, {given.batch, length, heads, given.head_dim}, layout);
  }
  Tensor view =
      test.Output(given.dtype, {given.batch, heads, length, given.head_dim}, Layout::kHeads);
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

std::array<Tensor, 3> QueriesKeysAndValues(OpTester& test, const Case& given) {
  if (!given.shares_buffer) {
    return {Heads(test, given, given.seq, given.heads),
            Heads(test, given, given.kv_seq, given.kv_heads),
            Heads(test, given, given.kv_seq, given.kv_heads)};
  }
  const Tensor all = Heads(test, given, given.seq, given.heads + 2 * given.kv_heads);
  return {Slice(all, 2, 0, given.heads), Slice(all, 2, given.heads, given.kv_heads),
          Slice(all, 2, given.heads + given.kv_heads, given.kv_heads)};
}

Tensor Filled(OpTester& test, const Tensor& view, double mean) {
  test.Write(view, test.random().Normal(Count(view), mean, 1));
  return view;
}

}  // namespace

const OperatorOf<ForwardArgs> kForward =
    OPERATOR(sdpa_forward, VerifyForward, INPUT(q), INPUT(k), INPUT(v), INPUT(offsets), OUTPUT(y),
             OUTPUT(lse), OPTION(scale, 0), OPTION(causal, 0), OPTION(window, 0),
             OPTION(longest, 0), OPTION(tiled, 0), OPTION(plan, 0));

const OperatorOf<BackwardArgs> kBackward =
    OPERATOR(sdpa_backward, VerifyBackward, INPUT(dy), INPUT(q), INPUT(k), INPUT(v), INPUT(offsets),
             INPUT(y), INPUT(lse), OUTPUT(dq), OUTPUT(dk), OUTPUT(dv), OPTION(scale, 0),
             OPTION(causal, 0), OPTION(window, 0), OPTION(longest, 0), OPTION(deterministic, 0),
             OPTION(tiled, 0), OPTION(plan, 0));

ForwardArgs Forward(OpTester& test, const Case& given) {
  const auto [q, k, v] = QueriesKeysAndValues(test, given);
  ForwardArgs args = kForward.Defaults();
  args.q = Filled(test, q, 0);
  args.k = Filled(test, k, 0);
  args.v = Filled(test, v, 0.25);
  args.y = Heads(test, given, given.seq, given.heads);
  args.lse = test.Output(kF32, {given.batch, given.heads, given.seq}, Layout::kDense);
  args.causal = given.causal;
  args.window = given.window;
  args.tiled = 1;
  if (test.random().Chance()) args.scale = test.random().OneOf({0.3, 1.5}) * ScaleOf(args);
  if (given.documents.empty()) return args;

  Values offsets(given.documents.size() + 1);
  std::partial_sum(given.documents.begin(), given.documents.end(), offsets.begin() + 1);
  args.offsets =
      test.Input(test.random().IndexDtype(), {std::ssize(offsets)}, offsets, Layout::kSpaced);
  if (test.random().Chance()) args.longest = std::ranges::max(given.documents);
  return args;
}

BackwardArgs Backward(OpTester& test, const Case& given, const ForwardArgs& forward) {
  BackwardArgs args = kBackward.From(kForward(forward));
  args.dy = Filled(test, Heads(test, given, given.seq, given.heads), 0.25);
  args.tiled = 1;
  args.plan = nullptr;
  const auto [dq, dk, dv] = QueriesKeysAndValues(test, given);
  if (test.Gives()) args.dq = dq;
  if (test.Gives()) args.dk = dk;
  if (test.Gives()) args.dv = dv;
  return args;
}

}  // namespace stepfuse::test::sdpa
